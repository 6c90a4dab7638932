"""Empty modules in place of OmniSafe's simulator, plotting and logging-service imports."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

# Each module, with the names that OmniSafe imports from it. Any use of one is an error.
MOCKED_MODULES = {
    "safety_gymnasium": [],
    "gdown": [],
    "gymnasium.utils.save_video": ["save_video"],
    "matplotlib": ["pylab"],
    "matplotlib.pyplot": [],
    "pandas": ["DataFrame"],
    "seaborn": [],
    "torch.utils.tensorboard.writer": ["SummaryWriter"],
    "wandb": [],
}


def install():
    for name, members in MOCKED_MODULES.items():
        sys.modules[name] = module_from_spec(ModuleSpec(name, None))
        vars(sys.modules[name]).update(dict.fromkeys(members))
