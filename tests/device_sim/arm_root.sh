#!/bin/sh
# Unpacks Debian's Python for 64-bit Arm into build/arm, with the packages that the simulator needs, for test_arm.py.
# It changes nothing outside that folder. Usage: arm_root.sh PYTHON, where PYTHON has torch_tpu installed.
set -eu
root="$(cd "$(dirname "$0")/../.." && pwd)/build/arm"
rm -rf "$root"
mkdir -p "$root/apt/lists/partial" "$root/apt/archives/partial"
touch "$root/apt/status"

arm_apt() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1 \
        -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt" "$@"
}
arm_apt update
arm_apt install --download-only --no-install-recommends python3 libstdc++6
for package in "$root"/apt/archives/*.deb; do dpkg -x "$package" "$root"; done
rm -r "$root/apt"

# With the host's llvmlite, the host can compile the kernels, which is far quicker than the emulator.
version=$(readlink "$root/usr/bin/python3")
llvmlite=$("$1" -c "import llvmlite; print(llvmlite.__version__)")
"$1" -m pip install --quiet --target "$root/packages" --python-version "${version#python}" --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 "llvmlite==$llvmlite" \
    charset-normalizer ml-dtypes numpy platformdirs
