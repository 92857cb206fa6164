cmake_minimum_required(VERSION 4.4)
project(rankdiff VERSION 1.0.0 LANGUAGES C CXX
        DESCRIPTION "Finds where, and why, two distributed training runs stop agreeing")

# Clang builds only the fuzzers.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "rankdiff requires GCC 16, but ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}: "
                      "see docs/install.md")
endif()

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

option(RANKDIFF_TESTS "Build the tests" ON)
option(RANKDIFF_WERROR "Treat compiler warnings as errors" OFF)
option(RANKDIFF_FUZZ "Build the libFuzzer targets (needs Clang; add RANKDIFF_SANITIZE)" OFF)
# A compiler cache cannot reuse what was built on a precompiled header.
include(CMakeDependentOption)
cmake_dependent_option(RANKDIFF_PCH "Precompile common headers" ON "NOT CMAKE_CXX_COMPILER_LAUNCHER" OFF)
set(RANKDIFF_SANITIZE "" CACHE STRING "Sanitizers, as in address,undefined")

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${RANKDIFF_WERROR}>:-Werror>)
if(RANKDIFF_SANITIZE)
  add_compile_options(-fsanitize=${RANKDIFF_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${RANKDIFF_SANITIZE})
endif()
if(RANKDIFF_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
  add_link_options(-fsanitize=fuzzer-no-link)
endif()

# The programs must run on systems with an older libstdc++ and libgcc_s than GCC 16's. The system's C++ libraries, such
# as TBB and yaml-cpp, still load the system's libstdc++, and throw exceptions through the program. This requires:
# - One C++ runtime state. The program exports its libstdc++ symbols, which override the system's: do not hide them.
# - One unwinder. -static-libgcc would add a second, so -lgcc links only the arithmetic helpers statically.
cmake_dependent_option(RANKDIFF_STATIC_RUNTIME "Link libstdc++ statically" ON
                       "CMAKE_CXX_COMPILER_ID STREQUAL GNU;NOT RANKDIFF_SANITIZE" OFF)
if(RANKDIFF_STATIC_RUNTIME)
  add_link_options($<$<LINK_LANGUAGE:CXX>:-static-libstdc++>)
  string(APPEND CMAKE_CXX_STANDARD_LIBRARIES " -lgcc")
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
find_package(HDF5 1.10.7 REQUIRED COMPONENTS C)  # for H5Pset_file_locking
find_package(Boost 1.74 CONFIG REQUIRED COMPONENTS program_options)
find_package(nlohmann_json REQUIRED)
find_package(simdjson REQUIRED)
find_package(fmt REQUIRED)
find_package(TBB REQUIRED)
find_package(tsl-robin-map REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(HIGHWAY REQUIRED IMPORTED_TARGET libhwy)
pkg_check_modules(MINIZIP REQUIRED IMPORTED_TARGET minizip)
pkg_check_modules(SQLITE REQUIRED IMPORTED_TARGET sqlite3)
pkg_check_modules(PUGIXML REQUIRED IMPORTED_TARGET pugixml)
pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-cpp)
pkg_check_modules(DEFLATE REQUIRED IMPORTED_TARGET libdeflate)
pkg_check_modules(ZSTD REQUIRED IMPORTED_TARGET libzstd)
find_package(ZLIB REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

set(common_headers <algorithm> <array> <cmath> <filesystem> <functional> <map> <memory> <numeric> <optional> <ranges>
                   <set> <span> <string> <unordered_map> <vector> <fmt/format.h>)

# Builds src/<name> as the library rankdiff_<name>. A layer sees its own headers and those of the layers under DEPENDS,
# through links in the build directory, so that any other include, and thus a cycle, fails to compile.
function(rankdiff_add_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "DEPENDS;LIBRARIES")
  set(links ${PROJECT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${links}/public/rankdiff ${links}/private)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/include/rankdiff/${name} ${links}/public/rankdiff/${name} SYMBOLIC)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/src/${name} ${links}/private/${name} SYMBOLIC)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/${name}/*.cpp)
  add_library(rankdiff_${name} STATIC ${sources})
  target_include_directories(rankdiff_${name} PUBLIC ${links}/public PRIVATE ${links}/private)
  list(TRANSFORM layer_DEPENDS PREPEND rankdiff_)
  target_link_libraries(rankdiff_${name} PUBLIC ${layer_DEPENDS} PRIVATE ${layer_LIBRARIES})
  if(RANKDIFF_PCH)
    target_precompile_headers(rankdiff_${name} PRIVATE ${common_headers})
  endif()
endfunction()

rankdiff_add_layer(core LIBRARIES nlohmann_json::nlohmann_json PkgConfig::YAML PkgConfig::ZSTD ZLIB::ZLIB)
target_link_libraries(rankdiff_core PUBLIC fmt::fmt TBB::tbb tsl::robin_map)
target_include_directories(rankdiff_core SYSTEM PUBLIC ${XXHASH_INCLUDE_DIR})
rankdiff_add_layer(tensor DEPENDS core LIBRARIES PkgConfig::HIGHWAY PkgConfig::MINIZIP)
rankdiff_add_layer(trace DEPENDS core)
rankdiff_add_layer(import DEPENDS tensor trace LIBRARIES simdjson::simdjson nlohmann_json::nlohmann_json
                                                         PkgConfig::DEFLATE)
rankdiff_add_layer(graph DEPENDS trace)
rankdiff_add_layer(analysis DEPENDS graph tensor LIBRARIES nlohmann_json::nlohmann_json)
rankdiff_add_layer(store DEPENDS analysis LIBRARIES HDF5::HDF5 PkgConfig::DEFLATE nlohmann_json::nlohmann_json)
rankdiff_add_layer(report DEPENDS store LIBRARIES nlohmann_json::nlohmann_json OpenSSL::Crypto PkgConfig::DEFLATE
                                                  PkgConfig::PUGIXML PkgConfig::SQLITE PkgConfig::YAML)
rankdiff_add_layer(runtime DEPENDS import report LIBRARIES MPI::MPI_CXX)
rankdiff_add_layer(shapes DEPENDS runtime LIBRARIES nlohmann_json::nlohmann_json)
rankdiff_add_layer(cli DEPENDS shapes LIBRARIES Boost::program_options nlohmann_json::nlohmann_json)

set_source_files_properties(src/core/version.cpp PROPERTIES COMPILE_DEFINITIONS RANKDIFF_VERSION="${PROJECT_VERSION}")

# src/core/config.cpp embeds the default configuration, and all dialects as one JSON array.
file(GLOB dialect_files CONFIGURE_DEPENDS configs/dialects/*.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${dialect_files})
set(dialects "[]")
foreach(path IN LISTS dialect_files)
  file(READ ${path} dialect)
  string(JSON dialect_count LENGTH "${dialects}")
  string(JSON dialects SET "${dialects}" ${dialect_count} "${dialect}")
endforeach()
file(CONFIGURE OUTPUT embedded/dialects.json CONTENT "@dialects@" @ONLY)
target_compile_options(rankdiff_core PRIVATE --embed-dir=${PROJECT_SOURCE_DIR}/configs
                                             --embed-dir=${PROJECT_BINARY_DIR}/embedded)

add_executable(rankdiff src/main.cpp)
target_link_libraries(rankdiff PRIVATE rankdiff_cli)
# The installed program finds libraries from environment modules or conda. CMake omits the compiler's own directories.
set_target_properties(rankdiff PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
# The program describes itself. In a shell that srun started, it must not take itself for a task of that job.
set(describe ${CMAKE_COMMAND} -E env --unset=PMIX_RANK --unset=PMI_RANK $<TARGET_FILE:rankdiff>)
add_custom_command(TARGET rankdiff POST_BUILD
  COMMAND ${describe} --manual > rankdiff.1
  COMMAND ${describe} --completion > rankdiff.bash
  BYPRODUCTS rankdiff.1 rankdiff.bash VERBATIM)

# The recorder's CPU kernel. It is written beside the Python sources, so that a checkout on PYTHONPATH has it, and is
# installed with them. Python cannot load a sanitized library.
if(NOT RANKDIFF_SANITIZE AND NOT RANKDIFF_FUZZ)
  add_library(row_summary MODULE src/kernels/row_summary.cpp)
  target_include_directories(row_summary PRIVATE include)
  target_compile_options(row_summary PRIVATE -ffp-contract=fast -fno-exceptions -Wno-psabi)
  set_target_properties(row_summary PROPERTIES LINKER_LANGUAGE C CXX_VISIBILITY_PRESET hidden
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/src/python/rankdiff_record)
  target_link_libraries(row_summary PRIVATE m)
  target_link_options(row_summary PRIVATE LINKER:--as-needed)
endif()

include(GNUInstallDirs)
set(RANKDIFF_PYTHON_DIR lib/python3/dist-packages CACHE STRING "Where the Python module goes, under the prefix")
install(TARGETS rankdiff)
install(FILES ${PROJECT_BINARY_DIR}/rankdiff.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES ${PROJECT_BINARY_DIR}/rankdiff.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
        RENAME rankdiff)
install(DIRECTORY configs DESTINATION ${CMAKE_INSTALL_DATADIR}/rankdiff)
install(PROGRAMS scripts/rankdiff.sbatch scripts/plot_errors.py DESTINATION ${CMAKE_INSTALL_DATADIR}/rankdiff)
install(FILES src/python/rankdiff_result.py DESTINATION ${RANKDIFF_PYTHON_DIR})
install(DIRECTORY src/python/rankdiff src/python/rankdiff_record DESTINATION ${RANKDIFF_PYTHON_DIR}
        PATTERN __pycache__ EXCLUDE)
install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DOCDIR})
file(GLOB top_level_pages CONFIGURE_DEPENDS *.md)
install(FILES ${top_level_pages} DESTINATION ${CMAKE_INSTALL_DOCDIR})

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "rankdiff" CACHE STRING "The package's Maintainer field")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "Merges the msprobe dumps of two runs, whatever their parallel layouts,
compares them alone or under MPI, and names the first divergence.")
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS openmpi-bin)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "python3-h5py, python3-pandas")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "bash-completion, hdf5-tools, python3-matplotlib")
include(CPack)

if(RANKDIFF_TESTS)
  enable_testing()
  add_subdirectory(mpi_tests)
endif()
if(RANKDIFF_FUZZ)
  add_subdirectory(mpi_tests/fuzz)
endif()
