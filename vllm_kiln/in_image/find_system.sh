#!/bin/sh
# Ask the image's own package manager for system packages, and leave its answer in /outputs. It needs no Python.
# Usage: find_system.sh resolve "apt=NAME dnf=NAME ..."...    for each list, the files that installing it takes
#        find_system.sh fetch FILE...                        the files, and in `absent` those that apt's mirrors lack
set -euf
action=$1
shift
mkdir -p /outputs

# Write a line "read|unread SUITE ARCHIVE" for each source. apt keeps no file of an index that it has refused.
apt_update() {
    find /var/lib/apt/lists -type f -delete 2> /dev/null || true  # The image may have old ones.
    apt-get --quiet update || true  # A vendor's base may list a source that only it can reach.
    # shellcheck disable=SC2016
    apt-get indextargets --no-release-info --format '$(FILENAME) $(RELEASE) $(SITE)' 'Created-By: Packages' \
        | while read -r index source; do
            kept=$(find "${index%/*}" -path "${index%_*_binary-*}_*" -o -path "$index*")
            if [ -n "$kept" ]; then echo "read $source"; else echo "unread $source"; fi
        done | sort -u > /outputs/indexes
}

apt_resolve() {
    [ -e /outputs/indexes ] || apt_update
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
        : > /tmp/said
        for archive in $last $archives; do
            if /usr/lib/apt/apt-helper -qq download-file "$archive$file" "/outputs/${file##*/}" 2>> /tmp/said; then
                last=$archive
                continue 2
            fi
        done
        rm -f "/outputs/${file##*/}"
        cat /tmp/said
        grep -Eq ' (404|410) |File not found' /tmp/said || exit 1
        echo "$file" >> /outputs/absent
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
