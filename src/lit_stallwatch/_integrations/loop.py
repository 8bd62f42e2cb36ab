from lit_stallwatch._adapters.loop import Watcher as Watcher
