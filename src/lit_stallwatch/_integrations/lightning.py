from lit_stallwatch._adapters.lightning import StallWatch as StallWatch
