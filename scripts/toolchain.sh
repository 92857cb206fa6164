# shellcheck shell=bash
# Source this file from the repository root. Each function checks the versions of the tools on the PATH, and if one is
# too old, as Debian 12's are, prepends a conda-forge environment to the PATH.

# has_version TOOL REQUIRED_VERSION VERSION_OPTION
has_version() {
  local version
  version=$("$1" "$3" 2>/dev/null | grep -om1 '[0-9][0-9.]*') || true
  sort --version-sort --check=quiet <<<"$2"$'\n'"$version" && return
  echo "rankdiff requires $1 $2 or later, and the PATH has ${version:-none}. Using conda-forge's instead." >&2
  return 1
}

# Wraps conda-forge's GCC so that it builds against the system's libraries: --sysroot selects their headers,
# -rpath-link finds their dependencies, and builtin.specs omits the environment's include path and RPATH. Only the
# sanitizers' runtimes need that RPATH.
write_toolchain_wrappers() {
  local prefix=$1 compiler
  mkdir -p "$prefix/wrappers"
  for compiler in cc c++ gcc g++; do
    cat >"$prefix/wrappers/$compiler.$$" <<WRAPPER
#!/bin/sh
case "\$*" in *-fsanitize=*) set -- "\$@" "-Wl,-rpath,$prefix/lib" ;; esac
exec "$prefix/bin/$compiler" --sysroot=/ -specs=builtin.specs -Wl,-rpath-link,/usr/lib/$(uname -m)-linux-gnu "\$@"
WRAPPER
    chmod +x "$prefix/wrappers/$compiler.$$"
    mv "$prefix/wrappers/$compiler.$$" "$prefix/wrappers/$compiler" # atomic, in case another build is running
  done
  ln -sf "$prefix"/bin/{cmake,cpack,ctest} "$prefix/wrappers"
}

# CMake itself checks a compiler that $CXX names.
require_build_tools() {
  { [[ -n ${CXX:-} ]] || has_version c++ 16 -dumpfullversion; } && has_version cmake 4.4 --version && return
  local prefix
  prefix=$(scripts/create-environment toolchain) || return
  write_toolchain_wrappers "$prefix"
  PATH=$prefix/wrappers:$PATH
}

require_node() {
  has_version node 26 --version && return
  local prefix
  prefix=$(scripts/create-environment node) || return
  PATH=$prefix/bin:$PATH
}
