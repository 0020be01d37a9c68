"""The GPU back end: Triton kernels over torch tensors. `backend.py` puts them behind the kernel interface.

Three habits keep a row's bits apart from its batch:
- A tile's shape comes from the model, the dtype, the kind of card and Triton's version alone.
- Triton compiles a kernel anew when an integer is 1 or a multiple of 16, and may then add a row up in another order.
  So every integer that depends on the batch is listed in `do_not_specialize`.
- The compiler may not fuse a multiply with an add, since it could do so in one kernel and not in its twin.
"""

UNFUSED = {"enable_fp_fusion": False}
