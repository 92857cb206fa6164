find_package(GTest REQUIRED)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC rankdiff_cli GTest::gmock nlohmann_json::nlohmann_json)
target_compile_definitions(test_support PRIVATE
  RANKDIFF_PROGRAM="$<TARGET_FILE:rankdiff>" RANKDIFF_MPIEXEC="${MPIEXEC_EXECUTABLE}"
  RANKDIFF_TEST_DATA="${CMAKE_CURRENT_BINARY_DIR}/data" RANKDIFF_SOURCE="${PROJECT_SOURCE_DIR}")

file(GLOB archives CONFIGURE_DEPENDS data/*.tar.xz)
foreach(archive IN LISTS archives)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${archive})
  get_filename_component(name ${archive} NAME_WE)
  set(stamp ${CMAKE_CURRENT_BINARY_DIR}/data/${name}.unpacked)
  if(${archive} IS_NEWER_THAN ${stamp})
    file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${CMAKE_CURRENT_BINARY_DIR}/data)
    file(TOUCH ${stamp})
  endif()
endforeach()

function(add_test_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_support)
  add_dependencies(${name} rankdiff)
  # Test bodies gain nothing from the optimiser, and compile three times as fast without it.
  target_compile_options(${name} PRIVATE -O0)
  if(RANKDIFF_SANITIZE MATCHES undefined)
    # A check at every pointer in GoogleTest's macros nearly doubles the compile time. The library keeps them.
    target_compile_options(${name} PRIVATE -fno-sanitize=null,alignment,vptr,pointer-overflow)
  endif()
  if(RANKDIFF_PCH)
    target_precompile_headers(${name} PRIVATE ${common_headers} <gmock/gmock.h> <nlohmann/json.hpp> <random>)
  endif()
endfunction()

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp)
add_test_program(rankdiff_tests ${test_sources})
target_link_libraries(rankdiff_tests PRIVATE GTest::gtest_main PkgConfig::HIGHWAY)
include(GoogleTest)
gtest_discover_tests(rankdiff_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)

add_test(NAME forgotten_field
         COMMAND ${CMAKE_CXX_COMPILER} -std=c++23 -fsyntax-only -I${PROJECT_SOURCE_DIR}/include
                 ${CMAKE_CURRENT_SOURCE_DIR}/runtime/forgotten_field.cpp)
set_tests_properties(forgotten_field PROPERTIES PASS_REGULAR_EXPRESSION "must list every member")

# These bring their own main, which holds the Cluster.
file(GLOB mpi_sources CONFIGURE_DEPENDS mpi/*_mpi.cpp)
if(mpi_sources)
  add_test_program(rankdiff_mpi_tests ${mpi_sources})
  foreach(processes 1 2 3 5)
    add_test(NAME mpi_np${processes}
             COMMAND ${MPIEXEC_EXECUTABLE} --oversubscribe -np ${processes} $<TARGET_FILE:rankdiff_mpi_tests>
                     --gtest_brief=1)
    set_tests_properties(mpi_np${processes} PROPERTIES TIMEOUT 300 PROCESSORS ${processes} LABELS mpi
                         ENVIRONMENT "OMPI_ALLOW_RUN_AS_ROOT=1;OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1")
  endforeach()
endif()

add_test(NAME report_scripts COMMAND npm test --silent WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(report_scripts PROPERTIES TIMEOUT 60 LABELS browser)

set(RANKDIFF_PYTHON /usr/bin/python3 CACHE FILEPATH "The Python that has pytest, h5py and pandas")
set(RANKDIFF_TORCH_PYTHON python3 CACHE FILEPATH "The Python that has pytest, PyTorch and transformers")
foreach(suite python browser recorder jobs)
  file(GLOB python_tests CONFIGURE_DEPENDS ${suite}/test_*.py)
  if(python_tests)
    set(python ${RANKDIFF_PYTHON})
    if(suite MATCHES "recorder|jobs")
      set(python ${RANKDIFF_TORCH_PYTHON})
    endif()
    add_test(NAME ${suite}
             COMMAND ${python} -B -m pytest -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/${suite})
    # COST starts these long tests first.
    set_tests_properties(${suite} PROPERTIES TIMEOUT 1200 COST 100 LABELS ${suite}
      ENVIRONMENT "RANKDIFF=$<TARGET_FILE:rankdiff>;RANKDIFF_TEST_DATA=${CMAKE_CURRENT_BINARY_DIR}/data")
  endif()
endforeach()
