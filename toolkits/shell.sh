# shellcheck shell=bash
# Checks and the last step that the launch and conversion scripts share.

fail() {
    echo "error: $1" >&2
    exit 2
}

whole_number() { # NAME LEAST
    if ! [[ ${!1:-} =~ ^(0|[1-9][0-9]*)$ ]] || ((${!1} < $2)); then
        fail "$1 must be a whole number from $2, not '${!1:-}'"
    fi
}

switched_on() { # NAME DEFAULT
    case ${!1:-$2} in
        1 | true) return 0 ;;
        0 | false) return 1 ;;
        *) fail "$1 must be 1 or 0, not '${!1}'" ;;
    esac
}

print_and_run() { # COMMAND...
    local line
    printf -v line '%q ' "$@"
    echo "${line% }"
    switched_on DRY_RUN 0 || exec "$@"
}
