BIN := .venv/bin
# `make hardware` installs no environment. It uses PYTHON if given, else .venv, else python3.
READY_PYTHON := $(firstword $(PYTHON) $(wildcard $(BIN)/python) python3)
PYTHON ?= python3
OUT ?= build/hardware
# Packages that `make hardware` needs and that a machine with torch and pytest may lack.
WHEELS := cloudpickle psutil pyzmq mpi4py mpich tqdm gymnasium farama-notifications \
  stable-baselines3 sb3-contrib
RANKS ?= 2
C_SOURCES := $(wildcard omnidist/native/*/*.[ch])
# Development pins torch; the package itself takes any release from 2.4 on.
TORCH ?= torch==2.13.0
# The newest SB3 needs torch 2.8. With an older torch, pin SB3, or an old pip searches for a
# compatible release almost without end.
ifneq ($(filter torch==2.4.% torch==2.5.% torch==2.6.% torch==2.7.%,$(TORCH)),)
PINS := stable-baselines3==2.6.0 sb3-contrib==2.6.0 "gymnasium[mujoco]==1.1.1"
VENV_FLAGS := --upgrade-deps
endif
# TorchRL needs torch 2.11. With an older one, the tests on other libraries' trainers are skipped.
ifeq ($(PINS)$(filter torch==2.8.% torch==2.9.% torch==2.10.%,$(TORCH)),)
TRAINERS := .venv/trainers.installed
endif
MPI4PY := 4.1.2
SB3 := 2.9.2
INSTALL := $(BIN)/python -m pip install --quiet "$(TORCH)" $(PINS)

.PHONY: demo test quick lint pytest bench time-to-result hardware wheels mpi docs dist soak chaos fuzz sanitize mpi4py-tests sb3-tests bench-vector bench-failures

demo: .venv/examples.installed .venv/mujoco.installed
	$(BIN)/python examples/ppo.py --env Hopper-v5 --steps 200000 --parallel $(RANKS)

test: lint pytest

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Hundreds of processes import the package, so its bytecode is kept whatever the environment says.
# With three workers, two cores stay busy while tests wait for deadlines.
pytest: .venv/test.installed .venv/omnisafe.installed $(TRAINERS)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 3 --dist loadgroup

# The tests that start no whole job, on the pools shm-2 and shm-3. tests/conftest.py selects them.
quick: .venv/test.installed
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 3 --dist loadgroup --quick

bench: mpi .venv/bench.installed .venv/omnisafe.installed .venv/faster-fifo.installed
	$(BIN)/python benchmarks/collectives.py
	$(BIN)/python benchmarks/groups.py
	$(BIN)/python benchmarks/messages.py
	$(BIN)/python benchmarks/mpi_shim.py
	$(BIN)/python benchmarks/floors.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/lone.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/omnisafe_speed.py
	$(BIN)/python benchmarks/replicas.py
	$(BIN)/python benchmarks/rollout.py

bench-vector: .venv/bench.installed .venv/atari.installed .venv/vector-peers.installed
	$(BIN)/python benchmarks/vector.py

bench-failures: .venv/bench.installed .venv/rllib
	$(BIN)/python benchmarks/resuming.py
	$(BIN)/python benchmarks/failures.py --rllib .venv/rllib/bin/python

time-to-result: .venv/bench.installed .venv/atari.installed
	$(BIN)/python benchmarks/time_to_result.py
	$(BIN)/python benchmarks/porting.py

hardware:
	$(READY_PYTHON) benchmarks/hardware.py --out "$(OUT)" $(FLAGS)

wheels:
	rm -rf build/wheels
	$(READY_PYTHON) -m pip download --quiet --no-deps --only-binary :all: --dest build/wheels \
	  $(FLAGS) $(WHEELS)

# MPICH is installed in .venv itself. Open MPI and Intel MPI have files of the same names, so each
# gets its own prefix.
mpi: .venv/mpi/openmpi .venv/mpi/impi-rt

docs: .venv/test.installed
	$(BIN)/python tools/reference.py

dist: .venv/test.installed
	$(BIN)/python -m build

soak: .venv/test.installed
	PYTHONPATH=tests $(BIN)/python -m stress.soak $(FLAGS)

chaos: .venv/test.installed
	PYTHONPATH=tests $(BIN)/python -m stress.chaos $(FLAGS)

fuzz: .venv/test.installed
	$(BIN)/python tests/stress/fuzz_checkpoint.py $(FLAGS)

mpi4py-tests: .venv/test.installed build/mpi4py-$(MPI4PY)/test
	$(BIN)/python tests/stress/mpi4py_suite.py build/mpi4py-$(MPI4PY)/test

# Also runs the tests of the wrappers that `make test` skips for lack of their packages.
sb3-tests: .venv/test.installed .venv/wrappers.installed build/stable_baselines3-$(SB3)/tests
	$(BIN)/python tests/stress/sb3_suite.py build/stable_baselines3-$(SB3)/tests/test_vec_envs.py
	$(BIN)/pytest tests/vector -k wrapper

# Builds in a copy, so that the C extension in this tree is unchanged. Leak detection is off,
# because Python leaks by design. The quarantine is small, because tests of memory use would count
# the freed memory that the sanitizer holds there.
sanitize: .venv/test.installed
	rm -rf build/sanitize && mkdir -p build/sanitize
	cp -r benchmarks docs omnidist tests tools setup.py setup.cfg pyproject.toml README.md build/sanitize
	cd build/sanitize && rm -f omnidist/native/*.so && \
	  CFLAGS="-g -fsanitize=address,undefined -fno-sanitize-recover=all" \
	  ../../$(BIN)/python setup.py --quiet build_ext --inplace && \
	  LD_PRELOAD="$$(cc -print-file-name=libasan.so) $$(cc -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=32 PYTHONPATH=$$PWD \
	  ../../$(BIN)/python -m pytest -k "(shm and not test_teardown and not test_memory) or (test_extension and not threads) or test_short_soak or test_moments or programs_on_workers or ((test_fast_path or test_message_values) and not gloo)"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV_FLAGS) .venv

build/mpi4py-%/test: | .venv/test.installed
	$(BIN)/python -m pip download --quiet --no-deps --no-binary mpi4py --no-build-isolation \
	  --dest build mpi4py==$*
	tar -xzf build/mpi4py-$*.tar.gz -C build mpi4py-$*/test

build/stable_baselines3-%/tests: | .venv/test.installed
	$(BIN)/python -m pip download --quiet --no-deps --no-binary stable-baselines3 \
	  --no-build-isolation --dest build stable-baselines3==$*
	tar -xzf build/stable_baselines3-$*.tar.gz -C build stable_baselines3-$*/tests/test_vec_envs.py

.venv/mpi/%: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --ignore-installed --prefix $@ $*

# A test runs OmniSafe itself. Its dependencies are left out: they bring a simulator and old pins.
.venv/omnisafe.installed: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps omnisafe==0.5.0
	touch $@

# faster-fifo is not among the extras that the tests install, because it needs a C++ compiler on
# platforms for which it has no wheel.
.venv/faster-fifo.installed: | $(BIN)/python
	$(BIN)/python -m pip install --quiet "faster-fifo>=1.5.2"
	touch $@

# PufferLib's dependencies are left out: they pin another torch, and its vectors need none of them.
.venv/vector-peers.installed: | $(BIN)/python
	$(BIN)/python -m pip install --quiet envpool==1.2.5
	$(BIN)/python -m pip install --quiet --no-deps pufferlib-core==3.0.23
	touch $@

# RLlib pins another Gymnasium, so it gets an environment of its own.
.venv/rllib: | $(BIN)/python
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet "$(TORCH)" "ray[rllib]==2.61.0" || (rm -rf $@; false)

.venv/%.installed: setup.cfg setup.py $(C_SOURCES) | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@
