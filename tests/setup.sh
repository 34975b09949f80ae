# shellcheck shell=sh
# Sourced from the repository's root: makes .venv, with trainwright and its development tools.
rigs=${TRAINWRIGHT_RIGS:-$PWD/.rigs}
export TRAINWRIGHT_RIGS="$rigs"
unset PYTHONDONTWRITEBYTECODE  # the tests start Python hundreds of times

if ! cmp -s pyproject.toml .venv/pyproject.toml; then
    [ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
    .venv/bin/python -m pip install --quiet --editable '.[dev]'
    # mypy needs the root, which is the package, under the package's name.
    mkdir -p .venv/link
    ln -sfn "$PWD" .venv/link/trainwright
    cp pyproject.toml .venv/
fi
