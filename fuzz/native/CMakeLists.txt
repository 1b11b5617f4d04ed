# The native harnesses. Needs Clang with its libFuzzer and sanitizer runtimes.
cmake_minimum_required(VERSION 3.20)
project(feedline_fuzz LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

set(native "${CMAKE_CURRENT_SOURCE_DIR}/../../native")
file(GLOB sources CONFIGURE_DEPENDS "${native}/*.cpp" "${native}/augment/*.cpp" "${native}/colour/*.cpp"
  "${native}/image/*.cpp" "${native}/jpeg/*.cpp" "${native}/seek/*.cpp" "${native}/storage/tar_members.cpp")
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)

add_library(core STATIC ${sources})
target_include_directories(core PUBLIC "${native}")
target_compile_options(core PUBLIC -O2 -g1 -ffp-contract=off -fsanitize=fuzzer-no-link ${sanitizers})
target_compile_definitions(core PUBLIC _GLIBCXX_ASSERTIONS FEEDLINE_EXACT_BUFFERS FEEDLINE_FUZZING)
target_link_options(core PUBLIC -fsanitize=fuzzer ${sanitizers})

foreach(harness augment colour jpeg members seek)
  add_executable(${harness} ${harness}.cpp)
  target_link_libraries(${harness} core)
endforeach()
