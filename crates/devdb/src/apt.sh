# shellcheck shell=sh
# Functions that install packages with apt, for `sendoff dev` and scripts/install-test-tools.

has() { command -v "$1" >/dev/null; }

is_root() { [ "$(id -u)" = 0 ]; }

can_use_apt() { has apt-get && { is_root || has sudo; }; }

as_root() {
    if is_root; then "$@"; else sudo "$@"; fi
}

# Says what is about to be installed, before sudo can ask for a password, and updates apt's lists.
prepare_apt() {
    echo "Installing $1 with apt-get$(is_root || echo ', through sudo')." >&2
    # One broken source fails the update, and the others may still have the package.
    as_root sh -c 'apt-get update || true'
}

apt_install() {
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends --no-remove "$@"
}

# Installs the first of the major versions given that apt has. The package `postgresql` would not do: its version
# may be too old, and it can upgrade a cluster that is already there.
install_postgresql() (
    can_use_apt || exit
    echo "No PostgreSQL server that Sendoff can use is installed." >&2
    prepare_apt "PostgreSQL's programs, but no system cluster,"
    for major; do
        apt-cache pkgnames "postgresql-$major" | grep -qx "postgresql-$major" || continue
        # Without this setting, the package creates a cluster and runs it as a service.
        settings=/etc/postgresql-common/createcluster.d/sendoff-install.conf
        trap 'as_root rm -f "$settings"' EXIT
        trap 'exit 1' HUP INT TERM
        as_root mkdir -p "${settings%/*}"
        echo 'create_main_cluster = false' | as_root tee "$settings" >/dev/null
        apt_install "postgresql-$major"
        exit
    done
    echo "apt has none of these versions of PostgreSQL: $*" >&2
    exit 1
)
