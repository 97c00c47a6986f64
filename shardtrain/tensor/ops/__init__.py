"""Our routes, by family. Importing this package registers them."""

from shardtrain.tensor.ops import addresses as addresses
from shardtrain.tensor.ops import assignment as assignment
from shardtrain.tensor.ops import autograd as autograd
from shardtrain.tensor.ops import copies as copies
from shardtrain.tensor.ops import elementwise as elementwise
from shardtrain.tensor.ops import properties as properties
from shardtrain.tensor.ops import reductions as reductions
