# Builds the two libraries into SIM_BUILD, for the torch of SIM_PYTHON. run.sh sets both.
out := $(SIM_BUILD)
site := $(shell $(SIM_PYTHON) -c 'import importlib.util as u; print(u.find_spec("torch").origin)')
site := $(site:/torch/__init__.py=)
cuda := -isystem $(site)/nvidia/cu13/include -isystem $(or $(CUDA_HOME),/usr/local/cuda)/include

all: $(out)/libcuda.so.1 $(out)/libsimops.so

$(out)/cublas_stubs.inc:
	nm -D -u $(site)/torch/lib/libtorch_cuda.so | grep -oP '\bcublas\w+' | grep -vE 'Create_v2|cublasLtCreate|AlgoGetHeuristic' | \
	  sed -E '/[gG]emm|gemv|dot|Dot|LtMatmul$$/{s/.*/WORK(&)/;b}; s/.*/OK(&)/' > $@

$(out)/ptx.o: src/ptx.cpp src/sim.h
	$(CXX) -std=c++17 -O2 -g1 -fPIC -mf16c -mfma -ffp-contract=off -frounding-math -c $< -o $@

$(out)/libcuda.so.1: src/runtime.cpp $(out)/ptx.o $(out)/cublas_stubs.inc
	$(CXX) -std=c++17 -O1 -g1 -fPIC -shared $(cuda) -I$(out) $< $(out)/ptx.o -Wl,-soname,libcuda.so.1,-Bsymbolic -o $@

$(out)/libsimops.so: src/ops.cpp src/sim.h
	$(CXX) -std=c++20 -O1 -fPIC -shared $(cuda) -isystem $(site)/torch/include $< -L$(site)/torch/lib -lc10 -lc10_cuda -ltorch_cpu -o $@
