#!/usr/bin/env bash
# Usage, from the repository's root: tools/test_under_wine.sh FOLDER PYTHON
#
# Installs conda-forge's Windows Python in FOLDER, with an environment for the plain install and
# for each of two extras, and runs tests/windows. PYTHON is a Linux one with the `dev` extra.
# A later run renews only xrayprep; delete FOLDER to renew the rest.
set -euo pipefail
mkdir -p "$1"
folder=$(realpath "$1") python=$2
pip=("$python" -m pip --quiet --disable-pip-version-check)

export WINDOWS=$folder WINEPREFIX=$folder/wine WINEDEBUG=-all LC_ALL=C.UTF-8
# No dialogues, and Microsoft's C library from conda-forge in place of Wine's own.
export WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe=;ucrtbase=n,b"

windows() {  # Python under Wine 8 cannot start with a plain file for its output.
    env -u PYTHONPATH ${tools:+PYTHONPATH="$tools"} wine "$@" </dev/null 2>&1 | cat
}

mkdir -p "$WINEPREFIX"
wineserver --persistent
trap 'wineserver --kill' EXIT
wine winecfg -v win10 >/dev/null 2>&1  # It also starts Wine's services, away from our pipes.

if [ ! -e "$folder/.installed" ]; then
    # Wine 8 lacks a call that the `platform` module makes from Python 3.12 on.
    micromamba create --yes --quiet --prefix "$folder/python" --platform win-64 \
        --override-channels --channel conda-forge python=3.11
    # It also lacks the library that gives Rust its random bytes. This one forwards that call.
    random=$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll
    echo "EXPORTS ProcessPrng = advapi32.SystemFunction036" >"$folder/random.def"
    [ -e "$random" ] || ld -m i386pep --shared --entry 0 -o "$random" "$folder/random.def"
    "${pip[@]}" install --upgrade --no-compile --target "$folder/pytest" pytest colorama
    touch "$folder/.installed"
fi

rm -rf "$folder/wheel"
"${pip[@]}" wheel --no-deps --wheel-dir "$folder/wheel" .
wheel=$(echo "$folder"/wheel/*.whl)
its_pip=("Z:$folder/python/lib/python3.11/site-packages/pip" --disable-pip-version-check)

for install in plain onnx serve; do
    home=$folder/$install
    [ "$install" = plain ] && extra= || extra=[$install]
    if [ ! -e "$home/.installed" ]; then
        windows "$folder/python/python.exe" -m venv --without-pip --clear "Z:$home"
        # Linux's pip is far quicker, but chooses dependencies as for Linux, so Windows' checks them.
        "${pip[@]}" install --platform win_amd64 --python-version 3.11 --only-binary=:all: \
            --no-compile --constraint constraints.txt --target "$home/Lib/site-packages" \
            "$wheel$extra" colorama
        windows "$home/Scripts/python.exe" "${its_pip[@]}" check
        touch "$home/.installed"
    fi
    # Only Windows' pip makes xrayprep.exe.
    windows "$home/Scripts/python.exe" "${its_pip[@]}" --quiet install --no-index --no-deps \
        --no-compile --force-reinstall --no-warn-script-location "Z:$wheel"
done

tools=Z:$folder/pytest windows "$folder/serve/Scripts/python.exe" -m pytest -q --noconftest \
    -o addopts= -o pythonpath= -p no:cacheprovider tests/windows/test_on_windows.py
"$python" -m pytest -q tests/windows/test_against_linux.py
