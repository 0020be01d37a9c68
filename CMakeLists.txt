cmake_minimum_required(VERSION 3.18)
project(samebit LANGUAGES CXX)

option(SAMEBIT_PORTABLE_ONLY "Build just the portable kernels, for tests of installing" OFF)
option(SAMEBIT_SANITIZE "Build the kernels at -O0 with ASan and UBSan, for tests" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# One source, built once per instruction set. Each build is a module of its own, so the linker can never hand
# one set's copy of an inline function to another.
function(add_kernels name)
  string(TOUPPER ${name} upper)
  nanobind_add_module(_${name} NOMINSIZE kernels/cpu/bindings.cpp)
  target_compile_features(_${name} PRIVATE cxx_std_20)
  target_compile_definitions(_${name} PRIVATE ISA=${name} ISA_${upper} MODULE_NAME=_${name})
  # A compiler that fused multiplies and adds as it saw fit could round one tile shape differently from another.
  target_compile_options(_${name} PRIVATE -fno-fast-math -ffp-contract=off -fno-math-errno)
  target_compile_options(_${name} PRIVATE -O3 -Wall -Wextra -Wno-psabi ${ARGN})
  target_link_libraries(_${name} PRIVATE Threads::Threads)
  if(SAMEBIT_SANITIZE)
    set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
    target_compile_options(_${name} PRIVATE -O0 -g ${sanitizers})
    target_link_options(_${name} PRIVATE ${sanitizers})
  endif()
  install(TARGETS _${name} LIBRARY DESTINATION samebit/kernels)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT SAMEBIT_PORTABLE_ONLY)
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprfchw)
  add_kernels(avx512_bf16 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16 -mfma -mprfchw)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64" AND NOT SAMEBIT_PORTABLE_ONLY)
  # GCC's first scheduling pass starts so many loads early that a tile's sums are spilled.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_kernels(neon)
  add_kernels(neon_bf16 -march=armv8.2-a+bf16)
endif()
