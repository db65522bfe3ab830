# Builds the two libraries into SIM_BUILD, for the torch of SIM_PYTHON. run.sh sets both.
OUT := $(SIM_BUILD)
FIND_TORCH := import importlib.util as util; print(util.find_spec("torch").origin)
TORCH := $(patsubst %/__init__.py,%,$(shell $(SIM_PYTHON) -c '$(FIND_TORCH)'))
CUDA := $(dir $(TORCH))nvidia/cu13
ifeq ($(wildcard $(CUDA)/lib/libcudart.so.13),)
  $(error the simulator needs a CUDA 13 build of torch, and $(SIM_PYTHON) has none)
endif
# The runtime's headers include some that come only with nvcc, so ask it where they are.
NVCC := $(if $(CUDA_HOME),$(CUDA_HOME)/bin/nvcc,$(or $(shell command -v nvcc),/usr/local/cuda/bin/nvcc))
TOOLKIT = $(shell $(NVCC) --dryrun -E -x cu - 2>&1 | sed -n 's/^.. INCLUDES=//p')
INCLUDES = -isystem $(CUDA)/include $(TOOLKIT)
FLAGS := -fPIC -g1 -Wall -Wno-sign-compare

# Its name changes with the path and the date of torch, so that another torch builds everything again.
TORCH_STAMP := $(OUT)/torch-$(shell stat -c %n%Y $(TORCH)/version.py | cksum | cut -d' ' -f1)
COMMON := Makefile simulator.h $(TORCH_STAMP)
OBJECTS := $(patsubst %.cpp,$(OUT)/%.o,$(wildcard ptx/*.cpp runtime/*.cpp))

.DELETE_ON_ERROR:
all: $(OUT)/libsimops.so $(OUT)/libcuda.so.1

$(TORCH_STAMP):
	mkdir -p $(OUT)/ptx $(OUT)/runtime
	rm -f $(OUT)/torch-*
	touch $@

$(OUT)/libsimops.so: operators.cpp $(COMMON)
	$(CXX) -std=c++20 -O1 $(FLAGS) $(INCLUDES) -isystem $(TORCH)/include -shared $< \
	  -L$(TORCH)/lib -lc10 -lc10_cuda -ltorch_cpu -o $@

# With the driver's soname, the preloaded library also answers dlopen.
$(OUT)/libcuda.so.1: $(OBJECTS)
	$(CXX) -shared $^ -Wl,-soname,libcuda.so.1,-Bsymbolic -o $@

$(OUT)/ptx/%.o: ptx/%.cpp $(wildcard ptx/*.h) $(COMMON)
	$(CXX) -std=c++17 -O2 $(FLAGS) -fvisibility=hidden -mf16c -mfma -ffp-contract=off \
	  -frounding-math -c $< -o $@

$(OUT)/runtime/%.o: runtime/%.cpp runtime/runtime.h ptx/ptx.h $(COMMON)
	$(CXX) -std=c++17 -O1 $(FLAGS) $(INCLUDES) -I$(OUT) -c $< -o $@

# All of the runtime and the driver, and what torch imports of the libraries.
$(OUT)/runtime/missing.o: $(OUT)/all_calls.inc
$(OUT)/all_calls.inc: $(COMMON)
	{ nm -D --defined-only $(CUDA)/lib/libcudart.so.13 | grep -oP ' T \K(__)?cuda\w+'; \
	  grep -oP '\bcu[A-Z]\w+' $(CUDA)/include/cuda.h; \
	  nm -D -u $(TORCH)/lib/libtorch_*.so | grep -oP ' \K(cublas|cupti|nccl)\w+'; \
	} | sort -u | sed 's/.*/CALL(&)/' > $@
