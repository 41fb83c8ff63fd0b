# shellcheck shell=bash disable=SC2154
# The one-time steps of scripts/wine/run, which sets $work, $checkout and Wine's variables.

PYTHON_VERSION=3.12
WINE_RELEASE=trixie  # Debian 13 has Wine 10; Debian 12's Wine 8 is untried

set_up() {
    mkdir -p "$work"
    for step in tools wine prefix python; do
        [ -e "$work/$step.done" ] && continue
        echo "Setting up $step in $work" >&2
        "set_up_$step"
        touch "$work/$step.done"
    done
}

conda_environment() {
    rm -rf "$1"
    micromamba create --quiet --yes --root-prefix "$work/conda" --channel conda-forge --prefix "$@"
}

set_up_tools() {
    conda_environment "$work/tools" patchelf uv
}

# Wine and every library under it, the C library too, are unpacked from a private apt root with nothing installed.
set_up_wine() {
    local apt=$work/apt root=$work/wine mirror
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sort -u | sed -n 1p)
    [ -n "$mirror" ] || { echo "apt knows no Debian mirror. Run apt-get update." >&2; exit 1; }
    mkdir -p "$apt"/{etc/apt/preferences.d,var/lib/apt/lists/partial,var/cache/apt/archives/partial}
    touch "$apt/status"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $WINE_RELEASE main" \
        >"$apt/etc/apt/sources.list"
    local private=(-qq -o "Dir=$apt" -o "Dir::State::status=$apt/status" -o Acquire::Languages=none)
    apt-get "${private[@]}" update
    apt-get "${private[@]}" install --download-only --no-install-recommends wine wine64
    rm -rf "$root"
    find "$apt" -name '*.deb' -print0 | xargs -0 -I{} dpkg-deb --extract {} "$root"
    rm -r "$apt"

    local libraries=$root/usr/lib/x86_64-linux-gnu
    for program in "$root"/usr/lib/wine/{wine64,wineserver64}; do
        patchelf --set-interpreter "$libraries/ld-linux-x86-64.so.2" \
            --force-rpath --set-rpath "$libraries:$libraries/wine/x86_64-unix" "$program"
    done
    # Debian's wrapper has absolute paths, and a moved Wine looks for its data one folder deeper.
    ln -sf wineserver64 "$root/usr/lib/wine/wineserver"
    ln -s . "$root/usr/share/wine/wine"
    # What the package's install script does: MinGW's zlib, signed at byte 64 as one of Wine's own libraries.
    local zlib=$root/usr/x86_64-w64-mingw32/lib/zlib1.dll
    { head -c 64 "$zlib"; printf '%-32s' 'Wine_builtin_DLL' | tr ' _' '\0 '; tail -c +97 "$zlib"; } \
        >"$libraries/wine/x86_64-windows/zlib1.dll"
}

set_up_prefix() {
    rm -rf "$WINEPREFIX"
    WINEDLLOVERRIDES=$no_desktop wine64 wineboot --init </dev/null &>"$work/prefix.log"
    WINEDLLOVERRIDES=$no_desktop wine64 winecfg -v win11 </dev/null &>>"$work/prefix.log"
    wineserver -k
    wineserver -w
}

set_up_python() {
    local python=$WINEPREFIX/drive_c/python
    conda_environment "$python" --platform win-64 "python=$PYTHON_VERSION"
    rm -rf "${python:?}"/{lib,bin}  # made for Linux, and they would hide Lib
    find "$python" -name '*.pdb' -delete  # py-spy crashes under Wine when it loads them
    mkdir -p "$checkout"
    (cd "$checkout" && WINEDLLOVERRIDES=$no_desktop wine64 "$python/python.exe" -m venv --without-pip .venv </dev/null)
    cp "$python/ucrtbase.dll" "$checkout/.venv/Scripts"
    wineserver -k
    wineserver -w
}
