"""Every function of another library that we hook, and every private name that we match.

A target is "module:attribute". One that ends in "?" is absent from some builds, and "f.<name>" is a
variable of the closure `f`. Each keyword names a hook that `Patches.add` is given, but for `reads`,
whose targets must only exist.
"""

from typing import Literal

Need = Literal["feature", "renumbering", "nothing"]
"""What is refused without the patch: its feature, taking another rank, or nothing."""

PATCHES: list["Patch"] = []


class Patch:
    """One entry: what the patch does, what goes wrong without it, and its targets."""

    def __init__(self, purpose: str, loss: str, need: Need, **targets: str | list[str]) -> None:
        self.purpose, self.loss, self.need = purpose, loss, need
        self.targets = {k: [v] if isinstance(v, str) else v for k, v in targets.items()}
        PATCHES.append(self)


_C10D, _NATIVE = "torch.distributed.distributed_c10d", "torch._C._distributed_c10d"
_NEW_GROUP = f"{_C10D}:_new_process_group_helper"
_DDP, _DCP = "torch.nn.parallel.distributed", "torch.distributed.checkpoint"
_FUNCTIONAL = "torch.distributed._functional_collectives"
_LOADER = "torch.utils.data.dataloader"
_STATEFUL = "torchdata.stateful_dataloader.stateful_dataloader"
_IN_THREAD = f"{_DCP}._async_thread_executor:_ThreadBasedAsyncCheckpointExecutor.execute_save"
_IN_PROCESS = f"{_DCP}._async_process_executor:_ProcessBasedAsyncCheckpointExecutor.execute_save"
_OPEN = ["torch.serialization:_open_zipfile_writer", "torch.serialization:_open_file_like"]
_SERIALIZE = [f"safetensors{module}:serialize_file" for module in ("", ".torch", ".numpy")]
_PROFILERS = [f"torch.autograd.profiler:{name}" for name in ("profile", "emit_nvtx", "emit_itt")]
_TRAINERS = "lightning.pytorch", "pytorch_lightning"
_FABRICS = "lightning.fabric", "lightning_fabric"

# Groups and stores

GROUPS = Patch(
    "hands each process group to its back end",
    "a restart cannot free the groups",
    "renumbering",
    new=_NEW_GROUP,
    split="torch.distributed:ProcessGroup.split_group",
)
STORES = Patch(
    "gives init_process_group the attempt's store, and ends waits on the script's own",
    "a rank that waits for a store is killed at hard_timeout",
    "renumbering",
    create="torch.distributed.rendezvous:_create_c10d_store",
    construct="torch.distributed:TCPStore.__init__",
    **{n: f"torch.distributed:Store.{n}" for n in ("get", "wait", "multi_get", "queue_pop")},
)
NCCL = Patch(
    "leaves the ending of NCCL groups to the abort",
    "an abort may deadlock",
    "renumbering",
    construct=[f"{_NATIVE}:ProcessGroupNCCL{kind}.__init__?" for kind in ("", "2", "Lazy")],
    end_directly=[f"{_NATIVE}:ProcessGroupNCCL.{name}?" for name in ("shutdown", "abort")],
    shut_down="torch.distributed:ProcessGroup.shutdown",
    abort="torch.distributed:ProcessGroup.abort",
)
GRAPHS = Patch(
    "frees the CUDA graphs that captured a collective",
    "an NCCL abort waits for them until hard_timeout",
    "renumbering",
    begin="torch.cuda:CUDAGraph.capture_begin",
    end="torch.cuda:CUDAGraph.capture_end",
    replay="torch.cuda:CUDAGraph.replay",
)
MESHES = Patch(
    "refuses a DeviceMesh of an ended attempt",
    "one that is kept has the wrong coordinates",
    "renumbering",
    construct="torch.distributed.device_mesh:DeviceMesh.__init__",
    new_group=_NEW_GROUP,
)
BYSTANDERS = Patch(
    "tells a checkpoint that a peer's fault has cut from one that failed",
    "a healthy rank may be blamed, or leave",
    "nothing",
    reads=f"{_DCP}.api:CheckpointException",
)

# Models, steps and loaders

DDP_WRAPPERS = Patch(
    "detaches the DDP wrappers of an ended attempt",
    "their hooks go on reducing gradients",
    "renumbering",
    wrap=f"{_DDP}:DistributedDataParallel._ddp_init_helper",
    reads=[
        f"{_DDP}:DistributedDataParallel.{n}" for n in ("_pre_forward", "_remove_autograd_hooks")
    ],
)
DDP_STARTS = Patch(
    "resumes DDP in its last buckets, with no needless broadcast",
    "a restart is slower, and its first step may round differently",
    "nothing",
    synchronize=f"{_DDP}:_sync_module_states",
    start=f"{_DDP}:DistributedDataParallel._ddp_init_helper",
    assign="torch.distributed:_compute_bucket_assignment_by_size",
)
STEPS = Patch(
    "sees optimizers and groups being made, and tells real steps from a checkpoint's",
    "steps and outages are miscounted",
    "renumbering",
    optimizer="torch.optim:Optimizer.__init__",
    group=_NEW_GROUP,
    reads=f"{_DCP}.state_dict:_init_optim_state",
)
PACE = Patch(
    "times a rank's waits for the others",
    "a slow rank is not found",
    "nothing",
    wait=[
        "torch.distributed:Work.wait",
        "torch.distributed:_broadcast_coalesced",
        f"{_FUNCTIONAL}:AsyncCollectiveTensor.wait",
        f"{_FUNCTIONAL}:AsyncCollectiveTensor.trigger_wait",
    ],
    ddp=f"{_DDP}:DistributedDataParallel._ddp_init_helper",
)
# These are hooked inside their decorator, since scripts import them by name, and the compiler
# knows them by identity. A hook on a group's method would pass for an override in its subclasses.
_BLOCKING = ["all_reduce", "broadcast", "reduce", "gather", "scatter", "send", "recv", "barrier"]
_BLOCKING += ["all_gather", "reduce_scatter", "all_to_all", "all_to_all_single"]
_RENAMED = ["all_gather_single", "all_gather_into_tensor"]
_RENAMED += ["reduce_scatter_single", "reduce_scatter_tensor"]
GPU_PACE = Patch(
    "times the waits for other ranks that are queued on a GPU's stream",
    "a slow rank is not found",
    "nothing",
    collective=[
        *(f"{_C10D}:{name}.<func>" for name in _BLOCKING),
        *(f"{_C10D}:{name}.<func>?" for name in _RENAMED),
    ],
    join="torch.cuda:Stream.wait_event",
)
SAVE_TIMES = Patch(
    "times a distributed checkpoint",
    "that time counts as a step's",
    "nothing",
    save=f"{_DCP}.state_dict_saver:_save_state_dict",
)
LOADERS = Patch(
    "ends a loader's workers with their attempt",
    "they live on with the old rank",
    "renumbering",
    check="torch.utils.data._utils.signal_handling:_error_if_any_worker_fails",
    start=f"{_LOADER}:_BaseDataLoaderIter._reset",
    shut_down=[
        f"{_LOADER}:_MultiProcessingDataLoaderIter._shutdown_workers",
        f"{_STATEFUL}:_StatefulMultiProcessingDataLoaderIter._shutdown_workers",
    ],
    spawn="multiprocessing.spawn:get_preparation_data",
)
LOADER_SIZES = Patch(
    "refuses a StatefulDataLoader's position from another world size",
    "samples are repeated or dropped",
    "renumbering",
    save=f"{_STATEFUL}:StatefulDataLoader.state_dict",
    load=f"{_STATEFUL}:StatefulDataLoader.load_state_dict",
)
FEEDS = Patch(
    "follows the DataLoaders that feed the loop",
    "remember() cannot replay a step with its samples",
    "feature",
    iterate=f"{_LOADER}:DataLoader.__iter__",
    take=f"{_LOADER}:_BaseDataLoaderIter.__next__",
    set_epoch="torch.utils.data:DistributedSampler.set_epoch",
    backward="torch.autograd:backward",
    reads=f"{_LOADER}:_BaseDataLoaderIter._next_data",
)
KEPT_COPIES = Patch(
    "notices copies of kept weights",
    "keep() could hand out a copy of trained weights",
    "feature",
    deepcopy="torch.nn:Parameter.__deepcopy__",
    state_dict="torch.nn:Module.state_dict",
)
KEPT_BUILDS = Patch(
    "sees whether keep()'s function reads the rank or a group",
    "it runs again in every attempt",
    "nothing",
    variable="os:_Environ.__getitem__",
    rank=f"{_C10D}:_get_default_group",
    group=f"{_C10D}:_rank_not_in_group",
)

# Files

WRITES = Patch(
    "makes saves atomic, and records them",
    "a restart may cut a checkpoint short, or set it back",
    "renumbering",
    open=_OPEN,
    pickle=["torch.serialization:_save", "torch.serialization:_legacy_save"],
    serialize=_SERIALIZE,
    read="safetensors:safe_open.__init__",
    finish=f"{_DCP}.filesystem:_FileSystemWriter.finish",
)
ASYNC_SAVES = Patch(
    "ends distributed checkpoints with their attempt",
    "one may run on into the next, or load as a mix of two",
    "renumbering",
    in_thread=_IN_THREAD,
    in_process=_IN_PROCESS,
    writer=f"{_DCP}._async_process_executor:_AsyncCheckpointProcess.__init__",
    plan=f"{_DCP}.filesystem:_FileSystemWriter.prepare_global_plan",
)
EXTENSIONS = Patch(
    "has a restart wait for a C++ extension's build, and frees a lost rank's lock",
    "the next build may wait for ever",
    "nothing",
    acquire="torch.utils.file_baton:FileBaton.try_acquire",
    build="torch.utils.cpp_extension:_run_ninja_build",
    load="torch.utils.cpp_extension:_jit_compile",
)

# The compiler

FRAGILE = Patch(
    "holds an interrupt back while the compiler or DTensor has switched the dispatch state",
    "any later operator may fail",
    "nothing",
    reads=[
        "torch._dynamo.convert_frame:",
        "torch._inductor.compile_fx:",
        "torch.distributed.tensor._sharding_prop:",
    ],
)
COMPILER_CACHE = Patch(
    "adds the rank to the compiler's cache key",
    "a rank may load another's code",
    "renumbering",
    graph="torch._dynamo.output_graph:OutputGraph.call_user_compiler",
    key="torch._functorch._aot_autograd.autograd_cache:autograd_cache_key",
)
COMPILED_CODE = Patch(
    "keeps the compiled code that is right on any rank",
    "a rank with a new number compiles everything again",
    "nothing",
    guarded="torch._dynamo.variables.builder:VariableBuilder.__call__",
    unguarded="torch._dynamo.variables.builder:SourcelessBuilder.create",
    limit="torch._dynamo.convert_frame:exceeds_recompile_limit",
    frame="torch._dynamo.convert_frame:_compile",
    rules="torch._dynamo.trace_rules:clear_lru_cache",
)
COMPILATIONS = Patch(
    "counts a busy compilation as progress",
    "a long one is taken for a hang",
    "nothing",
    start="torch._dynamo.callback:CompilationCallbackHandler.run_start_callbacks",
    end="torch._dynamo.callback:CompilationCallbackHandler.run_end_callbacks",
)

# The process

SETTINGS = Patch(
    "undoes the switches and signal handlers that an attempt has set, but not those of imports",
    "the next attempt starts with the wrong ones",
    "renumbering",
    import_begins="_frozen_importlib:_ModuleLockManager.__enter__",
    import_ends="_frozen_importlib:_ModuleLockManager.__exit__",
    lasting="torch.utils.data._utils.signal_handling:_set_SIGCHLD_handler",
)
SWITCHES = Patch(
    "reads each of torch's switches",
    "one that an interrupted attempt has set stays so",
    "nothing",
)
LOGGER = Patch(
    "keeps logging.config from disabling the wrapper's logger",
    "a job may end with no word",
    "nothing",
    disable="logging.config:_handle_existing_loggers",
)
PROFILERS = Patch(
    "stops the profilers that an attempt has left on",
    "the next one cannot start its own",
    "renumbering",
    start=["torch.profiler:profile.start", *(f"{kind}.__enter__" for kind in _PROFILERS)],
    stop=["torch.profiler:profile.stop", *(f"{kind}.__exit__" for kind in _PROFILERS)],
)
PROCESS_CHANGES = Patch(
    "undoes a script's exit handlers, log handlers and variables",
    "they pile up with each run",
    "nothing",
    register="atexit:register",
    add_handler="logging:Logger.addHandler",
    variable=["os:putenv", "os:unsetenv"],  # Dynamo traces the methods of `os.environ`.
)
OWN_MODULES = Patch(
    "runs a script's own modules again as they were first read",
    "an edit takes effect at a restart",
    "nothing",
    get_code="importlib.machinery:SourceFileLoader.get_code",
)
INTEROP_THREADS = Patch(
    "lets a script set the same number of inter-op threads again",
    "its process is recycled",
    "nothing",
    set="torch:set_num_interop_threads",
)

# Frameworks

LOCAL_MAIN = Patch(
    "gives a host a local main process after the loss of LOCAL_RANK 0",
    "nobody there saves or logs",
    "nothing",
    flag="accelerate.state:PartialState.is_local_main_process",
    rank=[
        "transformers.training_args:TrainingArguments.local_process_index",
        *(f"{package}.trainer.trainer:Trainer.local_rank" for package in _TRAINERS),
        *(f"{package}.fabric:Fabric.local_rank" for package in _FABRICS),
    ],
)
TRAINER_POSITION = Patch(
    "ends a job whose Trainer would resume at another place in its data",
    "samples are repeated or dropped",
    "renumbering",
    load="transformers.trainer:Trainer._load_optimizer_and_scheduler",
    begin="transformers.trainer_callback:CallbackHandler.on_train_begin",
)
LIGHTNING_DEVICES = Patch(
    "gives a spare a device under Lightning",
    "a spare fails when it is promoted",
    "nothing",
    devices=[
        f"{package}.accelerators.{kind}:{kind.upper()}Accelerator.get_parallel_devices"
        for package in _FABRICS + _TRAINERS
        for kind in ("cpu", "cuda")
    ],
)
TRAINERS = Patch(
    "attaches remember() to an unedited trainer",
    "a restart loses the steps since the trainer's own checkpoint",
    "nothing",
    transformers="transformers.trainer:Trainer.train",
    lightning=[f"{package}.trainer.trainer:Trainer._fit_impl" for package in _TRAINERS],
    torchtitan="torchtitan.components.checkpoint:CheckpointManager.load",
)

# Warm spares and rehearsals

SILENT_GROUPS = Patch(
    "gives a warm-up groups that talk to nobody",
    "spares stay cold",
    "feature",
    new_group=_NEW_GROUP,
    skip=[  # They would unpickle memory that nobody has written.
        f"{module}:{name}_object_list"
        for module in ("torch.distributed", _C10D)
        for name in ("broadcast", "recv")
    ],
)
ISOLATION = Patch(
    "keeps a warm-up from the job's files and stores",
    "spares stay cold",
    "feature",
    open=_OPEN,
    skip=[
        f"{_DCP}.state_dict_saver:_save_state_dict",
        f"{_DCP}.state_dict_loader:_load_state_dict",
        "torch._C:_autograd._ProfilerResult.save",
    ],
    async_save=[_IN_THREAD, _IN_PROCESS],
    # These write from C++, where no audit hook sees it.
    path_first=[
        "torch._C:PyTorchFileWriter.__init__",
        "torch._C:ScriptModule.save?",
        "torch._C:ScriptModule._save_for_mobile?",
        "torch._C:ScriptFunction.save?",
    ],
    path_second=[
        f"torch._C:_save_{what}?" for what in ("jit_module", "mobile_module", "parameters")
    ],
    serialize=_SERIALIZE,
    store=[f"torch.distributed:{kind}.__init__" for kind in ("TCPStore", "FileStore")],
)
NAN_INJECTION = Patch(
    "spoils a backward pass on request",
    "the fault `nan` cannot be injected",
    "feature",
    backward="torch.autograd:backward",
)
