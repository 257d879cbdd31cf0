#!/usr/bin/env bash
# What check_systemd.py runs in its virtual machine, as root. /home/user has the .deb, and the manual's
# examples as install.sh and without_root.sh.
set -euxo pipefail

as_user() { su --login user --command "set -e; $*"; }

eventually() { for _ in {1..120}; do "$@" && return; sleep 1; done; false; }

# The model has its first version and bytes, is stored on disk, and was in the tier $1.
is_stored() {
  as_user gpumemctl ls | grep -E "^model +$version .* disk +$1 " &&
    as_user gpumemctl get model - --format raw | cmp - <(tail -c 4096 /srv/models/model.npy)
}

# It has stayed in memory, and the keeper has it too.
is_kept() { is_stored device && as_user gpumemctl ls --json | grep '"kept": true'; }

# The arguments are the command that controls the units.
survive_everything() {
  as_user gpumemctl load model model.npy
  version=$(as_user gpumemctl ls | awk '$1 == "model" { print $2 }')
  as_user gpumemctl doctor
  as_user "$* reload gpumemd"
  dpkg --install /home/user/gpumemd_*.deb # To dpkg, the same version again is an upgrade.
  as_user "$* restart gpumemd"
  is_kept
  as_user "$* restart gpumemd-keeper"
  eventually is_kept
  as_user "$* kill --signal KILL gpumemd"
  eventually is_kept

  as_user "$* stop gpumemd gpumemd-keeper; $* start gpumemd"
  is_stored disk
}

# Stands in for NVIDIA's helper, which makes device files.
printf '#!/bin/sh\nmknod /dev/nvidiactl c 195 255\n' >/usr/bin/nvidia-modprobe
chmod +x /usr/bin/nvidia-modprobe

as_user . install.sh
[[ -c /dev/nvidiactl ]]
sed -i 's/^# \(model-root\|metrics-listen\)/\1/' /etc/gpumemd/gpumemd.toml
systemctl restart gpumemd
survive_everything sudo systemctl

# The sandbox lets it resolve a name and connect, with the variables of a file that only root reads.
# The metrics' server stands in for a hub that has no such model.
install -m 600 <(echo HF_ENDPOINT=http://localhost:9447) /etc/gpumemd/gpumemd.env
echo '127.0.0.1 localhost' >>/etc/hosts
systemctl restart gpumemd
(as_user gpumemctl load absent hf://my-org/absent 2>&1 || true) | grep "status 404"

# The host's daemon goes on, and this user's own takes its place for them.
loginctl enable-linger user
as_user ". without_root.sh; cp /srv/models/model.npy models"
as_user gpumemctl status | grep "unix:/tmp/gpumemd-$(id -u user)/"
survive_everything systemctl --user

dpkg --remove gpumemd
[[ $(systemctl is-active gpumemd gpumemd-keeper) == $'inactive\ninactive' ]]
echo "All checks have passed."
