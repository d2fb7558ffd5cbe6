#!/bin/sh
# Ask the image's own package manager for system packages, and leave its answer in /outputs. It needs no Python.
# Usage: find_system.sh resolve "apt=NAME dnf=NAME ..."...    for each list, the files that installing it takes
#        find_system.sh fetch FILE...
set -euf
action=$1
shift
mkdir -p /outputs

apt_resolve() {
    [ "$number" != 1 ] || apt-get --quiet update || true  # A vendor's base may list a source that only it can reach.
    apt-get --simulate --no-install-recommends install "$@" > /tmp/simulated || { cat /tmp/simulated; exit 1; }
    sed -n 's/^Inst \([^ ]*\) [^(]*(\([^ ]*\) .*/\1=\2/p' /tmp/simulated \
        | xargs --no-run-if-empty apt-cache show > "/outputs/$number/Packages"
}

# By its path, since a caching mirror keeps a file after the index has dropped it.
apt_fetch() {
    # shellcheck disable=SC2016
    archives=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | uniq)
    last=
    for file; do
        for archive in $last $archives ""; do
            [ -n "$archive" ] || { echo "kiln-absent: $file"; exit 1; }
            /usr/lib/apt/apt-helper -qq download-file "$archive$file" "/outputs/${file##*/}" 2> /tmp/said && break
            echo "${file##*/}: $(cat /tmp/said)"
        done
        last=$archive
    done
}

dnf_download() {
    # shellcheck disable=SC2046
    "$(command -v dnf || command -v yum)" install --assumeyes --downloadonly --setopt=cachedir=/tmp/dnf \
        --setopt=keepcache=True --setopt=install_weak_deps=False '--setopt=*.skip_if_unavailable=True' \
        --setopt=retries=2 --setopt=timeout=20 $([ ! -s /inputs/ca.pem ] || echo --setopt=sslcacert=/inputs/ca.pem) "$@"
    find /tmp/dnf -name '*.rpm' -exec cp {} "/outputs/$number" \;
}

if command -v apt-get > /dev/null; then
    manager=apt resolve=apt_resolve
elif command -v dnf > /dev/null || command -v yum > /dev/null; then
    manager=dnf resolve=dnf_download
else
    echo 'The base has none of apt-get, dnf and yum. Install system packages with a script step.'
    exit 1
fi
number=
# shellcheck disable=SC2046,SC2086
if [ "$action" = resolve ]; then
    for list; do
        number=$((number + 1))
        mkdir "/outputs/$number"
        names=$(printf '%s\n' $list | sed -n "s/^$manager=//p")
        [ -z "$names" ] || $resolve $names
    done
elif [ $manager = apt ]; then
    apt_fetch "$@"
else
    dnf_download $(printf '%s\n' "$@" | sed 's/\.rpm$//')
fi
