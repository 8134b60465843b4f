PYTHON ?= python3
BIN := .venv/bin
BENCHMARKS ?= outage restart overhead scale goodput memory numerics sections groups pace
ON_STAND_IN := $(BIN)/python -m tests.nccl.build -m pytest tests/gpu tests/nccl --numprocesses 3
VERSIONS ?= 3.11-2.11.0 3.14-2.16.0
QUICK := tests/_backends tests/_diagnostics tests/_os tests/_membership/test_failover.py \
  tests/_restart/test_restart.py tests/_torch/test_reentry.py tests/_watchdog/test_interrupt.py \
  tests/memory/test_exactness.py tests/memory/test_preamble.py tests/release tests/test_wrapper.py

.PHONY: test test-nccl test-gpu test-versions demo soak bench docs

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/python -m compileall -q inprocess  # Once, and not in each interpreter that a test starts.
	$(ON_STAND_IN)
	$(BIN)/pytest --numprocesses 4 --dist worksteal

test-nccl: .venv/installed
	$(ON_STAND_IN) -m ''

# With the Python that has the CUDA build of torch, and pytest.
test-gpu:
	$(PYTHON) -m pytest tests/gpu -m ''

# Each pair is a Python, which must be on the PATH, and a torch. PyPI's torch takes about 5 GB.
test-versions: $(VERSIONS:%=.versions/%/installed)
	status=0; for pair in $(VERSIONS); do \
	  .versions/$$pair/bin/pytest $(QUICK) --numprocesses 2 --dist worksteal || status=1; \
	done; exit $$status

demo: .venv/installed
	$(BIN)/inprocess run --nproc 4 examples/char_lm.py --faults

soak: .venv/installed .stacks/installed .ray/installed .kubernetes/installed
	$(ON_STAND_IN) -m soak
	$(BIN)/pytest -m soak --numprocesses 2 --dist worksteal
	$(BIN)/python -m tests.soak $(ARGS)

# In a network of its own: torch looks up the name of each address that it logs, and a resolver
# that drops some of those queries adds seconds to the libraries that log most.
bench: .venv/installed .peers/installed
	unshare --net --map-root-user sh -ec 'ip link set lo up; for name in $(BENCHMARKS); do \
	  $(BIN)/python -m tests.benchmarks.$$name; done'

docs: .venv/installed
	$(BIN)/python -m tests.test_docs

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.versions/%/installed: pyproject.toml
	python$(word 1,$(subst -, ,$*)) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable '.[lightning]' torch==$(word 2,$(subst -, ,$*)) \
	  hypothesis mypy numpy pytest pytest-xdist torchdata types-psutil
	touch $@

# NVIDIA's wheel asks for a newer glibc than the parts used here need.
.peers/installed: | .venv/installed
	$(BIN)/pip install --quiet --target .peers --no-deps --only-binary :all: \
	  --platform manylinux_2_39_x86_64 nvidia-resiliency-ext==0.6.0
	$(BIN)/pip install --quiet --target .peers --no-deps torchft==0.2.0
	$(BIN)/pip install --quiet --target .peers defusedxml httpx pyyaml opentelemetry-api==1.39.0 \
	  opentelemetry-sdk==1.39.0 opentelemetry-exporter-otlp-proto-http==1.39.0
	touch $@

# The stacks come without their dependencies, of which one would be another torch.
.stacks/installed: | .venv/installed
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(BIN)/pip install --quiet --target .stacks --no-deps \
	  torchtitan==0.2.2 megatron-core==0.16.1 deepspeed==0.20.3
	$(BIN)/pip install --quiet --target .stacks datasets==5.2.0 einops==0.8.2 hjson==3.1.0 \
	  msgpack==1.2.4 pillow==13.0.0 py-cpuinfo==9.0.0 tensorboard==2.22.0 tyro==1.0.17
	touch $@

.ray/installed: | .venv/installed
	$(BIN)/pip install --quiet --target .ray 'ray[train]==2.61.0'
	touch $@

.kubernetes/installed:
	micromamba create --quiet --yes --prefix $(CURDIR)/.kubernetes --channel conda-forge \
	  kubernetes-server=1.34 kubernetes-client=1.34 etcd
	touch $@
