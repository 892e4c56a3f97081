find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  set(BUILD_GMOCK OFF)
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(googletest)
endif()

function(ridgeline_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE Ridgeline::ridgeline)
  # Users compile the public headers with their own warnings. Optimising the tests would only lengthen the build.
  target_compile_options(${name} PRIVATE -O0 -Wall -Wextra -Wpedantic -Wshadow -Wno-missing-field-initializers -Werror)
  set_target_properties(${name} PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 120)
endfunction()

ridgeline_test(api_test attention_test.cpp c_api_test.cpp c_caller.c context_test.cpp cpp_api_test.cpp linear_test.cpp
               mx_test.cpp ordered_test.cpp)
target_link_libraries(api_test PRIVATE GTest::gtest_main Threads::Threads)

ridgeline_test(c_example "${PROJECT_SOURCE_DIR}/examples/rms_norm.c")
set_tests_properties(c_example PROPERTIES PASS_REGULAR_EXPRESSION "^1.00 2.00 3.00 4.00\n0.00 2.40 0.00 6.40\n$")
ridgeline_test(cpp_example "${PROJECT_SOURCE_DIR}/examples/swiglu.cpp")
set_tests_properties(cpp_example PROPERTIES PASS_REGULAR_EXPRESSION "^0.00 7.31\n17.62 -2.69\n$")

if(TARGET ridgeline_cuda)
  find_package(CUDAToolkit REQUIRED)
  ridgeline_test(cuda_test cuda_test.cpp)
  target_link_libraries(cuda_test PRIVATE GTest::gtest_main CUDA::cudart_static)
  set_tests_properties(cuda_test PROPERTIES SKIP_REGULAR_EXPRESSION "no GPU")
endif()
