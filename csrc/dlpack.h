// The part of DLPack 1.3 that we call. A test checks it against the header that torch ships.
#pragma once

#include <cstdint>

namespace tadema::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr const char* kCapsuleName = "dlpack_exchange_api";

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kRocm = 10 };
enum TypeCode : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kComplex = 5, kBool = 6 };

struct Device {
  int32_t type, index;

  // torch calls both kinds "cuda".
  bool is_gpu() const { return type == kCuda || type == kRocm; }
};

struct DataType {
  uint8_t code, bits;
  uint16_t lanes;
};

struct Tensor {
  void* data;
  Device device;
  int32_t ndim;
  DataType dtype;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

struct ExchangeApi {
  uint32_t major, minor;
  void* unused[4];  // the older table, and three functions that pass ownership
  int (*describe)(void* python_tensor, Tensor* out);
};

}  // namespace tadema::dlpack
