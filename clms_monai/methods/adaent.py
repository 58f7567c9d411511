"""AdaEnt (Bateson et al. 2020)."""

from clms_monai.methods.adami import AdaMI


class AdaEnt(AdaMI):
    """AdaMI with KL(prior ‖ predicted), in which an absent class adds no term of its own."""

    reverse = True
