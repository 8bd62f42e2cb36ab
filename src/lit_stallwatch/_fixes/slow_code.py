"""What to do about a line that takes the host's time. tests/fixes/test_slow_code_advice.py runs every example."""

from lit_stallwatch._fixes.advice import Advice

# In a dataset.
FOR_EACH_SAMPLE = Advice(
    "it runs for each sample",
    "Make this line cheaper, or do its work once, ahead of time: an index in place of a search, or a stored result.",
    "nothing",
)
READS = Advice(
    "it waits for a disk or a network",
    "Read from a faster or nearer disk, or pack small files into a few large ones.",
    "nothing",
)
DECODES = Advice(
    "it decodes an image",
    "Store the images at about the size that the training uses, so that there is less to decode.",
    "training",
)
TABLE_ROWS = Advice(
    "it takes one row of a pandas table",
    "Turn the columns into arrays once, and index those.",
    "nothing",
    "# in __init__:\nself.features = table[columns].to_numpy()\n# in __getitem__:\nrow = self.features[index]",
)
TOKENIZES = Advice(
    "it tokenizes text in every epoch",
    "Tokenize all the text once, before training, and keep the ids.",
    "nothing",
)
TRANSFORM = Advice(
    "it transforms each sample",
    "Use a cheaper transform, or apply this one to the whole batch on the GPU.",
    "training",
)
BEFORE_THE_CROP = Advice(
    "it works on pixels that are then thrown away",
    "If the order doesn't matter to you, put it after {}, where the image is smaller.",
    "training",
)
COLLATES = Advice(
    "it joins the samples into a batch",
    "Have each sample be a few tensors or arrays: Python lists and many small fields are joined one by one.",
    "nothing",
)
SAMPLES = Advice(
    "it draws the indices of a batch",
    "Draw an epoch's indices at once. A sampler runs in the loop, so workers don't help with it.",
    "numerics",
)
HANDS_OVER = Advice(
    "the batch goes from a worker to the loop",
    "Each tensor or object in a batch has its cost, however small it is. If there are many, join them into a few.",
    "nothing",
)
HANDS_OVER_MUCH = Advice(
    "a large batch goes from a worker to the loop",
    "Make batches of fewer or smaller tensors, such as uint8 images that are converted on the GPU.",
    "nothing",
)
KEEP_THE_ITERATOR = Advice(
    "a new iterator is made for each batch",
    "Keep one iterator, and make a new one only when it ends: iter(loader) starts the loader again.",
    "training",
    "def endless(loader):\n    while True:\n        yield from loader\n\nbatches = endless(loader)\n"
    "# in each step:\nbatch = next(batches)",
)
# In a step.
ON_THE_HOST = Advice(
    "it runs on the host",
    "Make it cheaper, do it once outside the loop, or move it into the DataLoader's workers.",
    "nothing",
)
NUMPY = Advice(
    "it is NumPy work on the host",
    "Do it with torch on the model's device, once outside the loop, or in the DataLoader's workers.",
    "numerics",
)
WAITS = Advice(
    "it waits, as for a disk, a network or another process",
    "Do it less often, or on a background thread that works on copies of any tensors.",
    "training",
)
METRIC = Advice(
    "it computes a metric",
    "Call the metric's update() in the step, and compute() only when you log it.",
    "training",
)
TINY_OPERATIONS = Advice(
    "it runs tiny operations for each item",
    "Work on all the items in one operation: by broadcasting, a mask or torch.stack, or for a list of parameters "
    "with a torch._foreach function.",
    "numerics",
    "loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())  # the mean of all",
)
PILING_HOOKS = Advice(
    "it adds a hook in every step",
    "Register the hook once, before the loop, or call remove() on its handle after each step.",
    "nothing",
)
JOINS = Advice(
    "it joins onto a tensor that grows with every step",
    "Append each step's part to a list and join them once, at the end, or keep only a running total.",
    "nothing",
)
GROWS = Advice(
    "it takes longer with every step",
    "Have this line work only on what is new: keep a running total, or only the latest items.",
    "nothing",
)
LAUNCHES = Advice("it launches many short kernels", "Have it launch fewer, larger kernels.", "numerics")
# An operator.
REPEATED_INDICES = Advice(
    "its backward pass adds up repeated indices one after another",
    "If it takes whole rows of a matrix, look them up as an embedding: the backward pass of indexing adds up repeated "
    "indices one after another.",
    "numerics",
    "rows = torch.nn.functional.embedding(indices, table)  # in place of table[indices]",
)
LARGE_TABLE = Advice(
    "its backward pass writes a gradient for every row",
    "Its backward pass writes a gradient for every row of the table. Give the Embedding sparse=True, with an optimizer "
    "that takes sparse gradients, such as SparseAdam.",
    "training",
)
SLICES = Advice(
    "the backward pass of each slice fills a tensor as large as the whole",
    "Cut the tensor up once, with unbind() or split(): the backward pass of each slice fills a tensor as large as the "
    "whole.",
    "numerics",
    "for piece in tensor.unbind(1):  # in place of tensor[:, at] for each at\n    pieces.append(piece)",
)
ODD_SIZES = Advice(
    "its sizes aren't multiples of 8",
    "Pad its sizes, such as that of the vocabulary, to multiples of 8, as the fast half-precision kernels need.",
    "training",
)
CPU_DTYPE = Advice("this CPU has no fast kernel for its dtype", "Run it in float32 on this CPU.", "numerics")
CONVOLUTION = Advice(
    "cuDNN has chosen a slow algorithm",
    "Try mixed precision, the channels_last layout or cudnn.benchmark, each of which has other algorithms for it.",
    "numerics",
)
ANOTHER_OPERATOR = Advice(
    "it is slow for these inputs",
    "Try it on contiguous inputs, along the last dimension or in another dtype, or write it with other operators.",
    "numerics",
)
