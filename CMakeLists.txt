cmake_minimum_required(VERSION 3.20)
project(feedline LANGUAGES NONE)

option(FEEDLINE_WERROR "Treat compiler warnings as errors" OFF)
option(FEEDLINE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

# Where the extension cannot be built, the package still installs and gives the same pixels through Pillow.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: Feedline is installed without its native extension.")
  return()
endif()
enable_language(CXX)
if(WIN32 OR NOT CMAKE_SIZEOF_VOID_P EQUAL 8 OR CMAKE_CXX_BYTE_ORDER STREQUAL "BIG_ENDIAN")
  message(WARNING "Not a 64-bit little-endian POSIX system: Feedline is installed without its native extension.")
  return()
endif()
find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(WARNING "No Python headers: Feedline is installed without its native extension.")
  return()
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  native/augment/effects.cpp
  native/augment/entries.cpp
  native/augment/erasing.cpp
  native/augment/mixing.cpp
  native/augment/operations.cpp
  native/colour/blend.cpp
  native/colour/blur.cpp
  native/colour/hsv.cpp
  native/colour/levels.cpp
  native/colour/smooth.cpp
  native/image/editor.cpp
  native/image/geometry.cpp
  native/image/output.cpp
  native/image/pad.cpp
  native/image/pixels.cpp
  native/image/resize.cpp
  native/image/resize_avx2.cpp
  native/image/resize_avx512.cpp
  native/image/resize_neon.cpp
  native/image/taps.cpp
  native/image/upright.cpp
  native/image/warp.cpp
  native/jpeg/codebook.cpp
  native/jpeg/colour.cpp
  native/jpeg/decoder.cpp
  native/jpeg/entropy.cpp
  native/jpeg/entropy_avx512.cpp
  native/jpeg/huffman.cpp
  native/jpeg/idct.cpp
  native/jpeg/idct_avx2.cpp
  native/jpeg/idct_avx512.cpp
  native/jpeg/idct_neon.cpp
  native/jpeg/markers.cpp
  native/jpeg/orientation.cpp
  native/jpeg/segments.cpp
  native/jpeg/walk.cpp
  native/python/augment.cpp
  native/python/colour.cpp
  native/python/edits.cpp
  native/python/module.cpp
  native/python/recipe.cpp
  native/python/shard_run.cpp
  native/python/storage.cpp
  native/seek/catalogue.cpp
  native/seek/hash.cpp
  native/seek/indexer.cpp
  native/seek/merger.cpp
  native/seek/pack.cpp
  native/storage/read_pool.cpp
  native/storage/tar_members.cpp
  native/workspace.cpp)
target_include_directories(_native PRIVATE native)
find_package(Threads REQUIRED)
target_link_libraries(_native PRIVATE Threads::Threads)
# A fused multiply-add rounds differently from Python and Pillow, and would move crops and change pixels.
target_compile_options(_native PRIVATE -Wall -Wextra -ffp-contract=off -fno-fast-math)

if(FEEDLINE_WERROR)
  target_compile_options(_native PRIVATE -Werror)
endif()
if(FEEDLINE_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_options(_native PRIVATE ${sanitizers} -fno-omit-frame-pointer)
  target_compile_definitions(_native PRIVATE _GLIBCXX_ASSERTIONS)
  target_link_options(_native PRIVATE ${sanitizers})
endif()

install(TARGETS _native LIBRARY DESTINATION feedline)
