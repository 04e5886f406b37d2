cmake_minimum_required(VERSION 3.26)
project(ulprit LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)
find_package(Threads REQUIRED)
option(ULPRIT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
set(ULPRIT_OUTPUT "" CACHE PATH "Where to put the modules; for development builds")
file(GLOB sources CONFIGURE_DEPENDS native/*/*.cpp)

# The same sources make one module per instruction set. Separate modules cannot share an inline
# function, so no AVX2 instruction can leak into the portable one.
function(add_core name)
  python_add_library(${name} MODULE WITH_SOABI USE_SABI 3.11 ${sources})
  target_include_directories(${name} PRIVATE native)
  target_compile_features(${name} PRIVATE cxx_std_17)
  target_compile_definitions(${name} PRIVATE ULPRIT_MODULE=${name})
  target_compile_options(${name} PRIVATE
    -ffp-contract=off -fno-math-errno -fvisibility=hidden -Wall -Wextra -Wno-psabi ${ARGN})
  target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  if(ULPRIT_SANITIZE)
    target_compile_options(${name} PRIVATE -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_link_options(${name} PRIVATE -fsanitize=address,undefined)
  endif()
  if(ULPRIT_OUTPUT)
    set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${ULPRIT_OUTPUT})
  endif()
  install(TARGETS ${name} DESTINATION ulprit/_native)
endfunction()

add_core(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  add_core(avx2 -mavx2 -mf16c)
endif()

# An editable install finds the entry point in src/ and must not shadow it with a copy.
if(NOT SKBUILD_STATE STREQUAL "editable")
  install(FILES src/_ulprit_pytest.py DESTINATION .)
endif()
