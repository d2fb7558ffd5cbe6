#!/bin/sh
# Turn Debian's unpacked packages into an installed system, as small as Debian's own slim image.
set -eu
export DEBIAN_FRONTEND=noninteractive PATH=/usr/sbin:/usr/bin
cp /usr/share/doc/apt/examples/debian.sources /etc/apt/sources.list.d/
for folder in doc info locale man; do
    echo "path-exclude=/usr/share/$folder/*"
    rm -rf "/usr/share/${folder:?}"/*
done > /etc/dpkg/dpkg.cfg.d/slim
printf 'path-include=/usr/share/doc/*/copyright\nforce-unsafe-io\n' >> /etc/dpkg/dpkg.cfg.d/slim
cat > /etc/apt/apt.conf.d/50slim <<'END'
Acquire::Languages "none";
APT::Keep-Downloaded-Packages "false";
Dir::Cache { pkgcache ""; srcpkgcache ""; };
END
# No package starts a service.
printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d

dpkg --force-depends --install /inputs/base-passwd_*.deb
dpkg --force-depends --unpack /inputs/*.deb
dpkg --configure --pending
rm -rf /inputs /var/cache/debconf/*-old /var/cache/ldconfig /var/lib/dpkg/*-old /var/log/*.log
