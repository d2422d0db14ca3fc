# What the studies' scripts share. JOBS is how many runs train at once.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/covey ] || scripts/setup dev
PATH=$PWD/.venv/bin:$PATH
rates=train.learning_rate=6e-5,2e-4,6e-4
steps_to_one_rates=train.learning_rate=4e-4,8e-4,1.6e-3

need_lab() {
    [ -f "runs/lab-$1/run.toml" ] || covey lab "$1"
}

compare() {
    covey compare "${@:2}" --jobs "${JOBS:-1}" --out "$out/$1"
}

# Like `compare`, with one run per arm on the validation puzzles of steps-to-one, and a seed that no test run has.
tune() {
    mkdir -p "$out"
    [ -s "$out/validation.jsonl" ] || python studies/tuning.py rows "${spare_steps:-0}" >"$out/validation.jsonl"
    compare "tuning/$1" "$2" task.test="$out/validation.jsonl" seed=1000 eval.samples=2 "${@:3}" --seeds 1
}

best() {
    python studies/tuning.py best "$@"
}

show() {
    PYTHONPATH=studies python "studies/$(basename "$out")/show.py" "$out"
}

run_parts() {
    local all=$1
    shift
    for part in ${*:-$all}; do
        $part
    done
}
