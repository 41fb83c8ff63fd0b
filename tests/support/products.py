"""A product with every fused form, made of the references, for machines that have no FP8 arithmetic."""

from tandem.kernels.products import REFERENCE_PRODUCT, Product
from tandem.kernels.reference import elementwise

FUSED_FORMS = {"from_swiglu": "swiglu", "from_norm": "add_norm", "from_gated_norm": "gated_norm"}


def fused_product(matrix, dtype, into_swiglu=False, calls=None):
    """`calls` is a set that gains the name of each fused form that is used."""
    run = REFERENCE_PRODUCT.bind(matrix, dtype).run

    def after(form):
        def fused(*arguments):
            if calls is not None:
                calls.add(form)
            return run(getattr(elementwise, FUSED_FORMS[form])(*arguments, dtype))

        return fused

    through = (lambda x: elementwise.swiglu(run(x), dtype)) if into_swiglu else None
    return Product(run, through, **{form: after(form) for form in FUSED_FORMS})
