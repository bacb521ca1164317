"""The outline of PyTorch's modules, for any Python: a round of calls for each line of input.

Each kernel is named after the paths that its stack should hold. The words `rename` and `swap` give
the same objects other paths. `renew` gives each a new dict, as when a new model's modules take the
addresses of the old one's. `elsewhere` calls the model from another line. After its calls, `empty`
takes the children out of their list, and `collect` clears the model as the garbage collector would.
`brief` first calls three small models of the same class. The last two have the same addresses.
"""

import collections
import sys
import threading

import driver


class Module:
    def __init__(self, kernel=None, **children):
        self.training = True
        self.__dict__["_modules"] = children
        self.kernel = kernel

    def _wrapped_call_impl(self, *args, **kwargs):
        return self.forward(*args, **kwargs)

    __call__ = _wrapped_call_impl

    def forward(self):
        if self.kernel:
            driver.launch(self.kernel)
        for child in self._modules.values():
            for each in child._modules.values() if type(child) is List else filter(None, [child]):
                each()


class List(Module):
    """It is never called."""


class Loss(Module):
    pass


class Net(Module):
    def forward(self):
        super().forward()
        Loss("Net/Loss")()


def layer(number):
    path = f"Net.layers.{number}"
    return Module(**{"größe": Module(f"Net/{path}/{path}.größe"), "absent": None})


def walk(module):
    yield module
    for child in filter(None, module._modules.values()):
        yield from walk(child)


def call_brief_models():
    parts, gone = [Module(), Module()], Net(a=Module("Net/Net.a"))
    gone()
    for names in ["ab", "ba"]:
        brief._modules.update(zip(names, parts, strict=True))
        for name, part in brief._modules.items():
            part.kernel = f"Net/Net.{name}"
        brief()


brief, layers = Net(), List()
layers._modules = collections.OrderedDict((str(number), layer(number)) for number in range(200))
for number in range(3, 199):
    layers._modules[str(number)] = Module()
del layers._modules["1"]
net = Net("Net", layers=layers)
holder, old_dicts = "layers", []
print("ready", flush=True)
for line in sys.stdin:
    if "exit" in line:
        break
    if "rename" in line:
        holder = "stack"
        net._modules.update(layers=List(), stack=layers)
    if "swap" in line:
        layers._modules.update({"0": layers._modules["2"], "2": layers._modules["0"]})
    for module in walk(net) if "renew" in line else []:
        old_dicts.append(module.__dict__)
        module.__dict__ = dict(module.__dict__)
    if "brief" in line:
        call_brief_models()
    for number in ["0", "2", "199"]:
        path = f"Net.{holder}.{number}"
        layers._modules[number]._modules["größe"].kernel = f"Net/{path}/{path}.größe"
    if "elsewhere" in line:
        Net.__call__(net)  # line: elsewhere
    else:
        net()
    thread = threading.Thread(target=net)
    thread.start()
    thread.join()
    if "empty" in line:
        kept = list(layers._modules.values())
        layers._modules.clear()
    if "collect" in line:
        del net.__dict__
    print("ok", flush=True)
driver.finish()
