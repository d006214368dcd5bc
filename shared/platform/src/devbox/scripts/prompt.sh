# shellcheck shell=bash
# Shows the expiry warning above each prompt of bash and zsh.

_gpu_dev_warn() {
    local result=$? warning
    if [ -f /run/gpuslice/warning ] && read -r warning </run/gpuslice/warning; then
        printf '\033[1;33m%s\033[0m\n' "$warning"
    fi
    return $result
}

if [ -n "${ZSH_VERSION-}" ]; then
    autoload -Uz add-zsh-hook && add-zsh-hook precmd _gpu_dev_warn
elif [ -n "${BASH_VERSION-}" ]; then
    case ${PROMPT_COMMAND-} in
    *_gpu_dev_warn*) ;;
    *) PROMPT_COMMAND="_gpu_dev_warn${PROMPT_COMMAND:+;$PROMPT_COMMAND}" ;;
    esac
fi
