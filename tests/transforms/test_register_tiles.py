"""Register tiles of any shape give the whole product."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cinnjax.ir.combiners import sum_of_products
from cinnjax.ir.dtypes import I32
from cinnjax.ir.expr import axis
from cinnjax.ir.loops import (
    Binding,
    Fold,
    For,
    allocated,
)
from cinnjax.transforms.register_tiles import Ahead, RegisterTile, as_contraction, tile_in_registers
from tests.transforms.interpreter import assert_equivalent
from tests.transforms.programs import (
    PARALLEL,
    REDUCTION,
    X,
    array,
    counting,
    fold,
    refused,
    seeded,
)

tiles = st.builds(
    RegisterTile,
    *(st.integers(1, 4), st.integers(1, 2), st.sampled_from([1, 2, 4]), st.integers(1, 9)),
    *[st.booleans()] * 3,
    st.sampled_from(Ahead),
)


def tiled(product, tile):
    return tile_in_registers(product, tile, bind=lambda body: body)


def product(rows, contracted, columns, taps=2):
    i, k, tap, j = map(axis, (rows, contracted, taps, columns))
    inner, right, sums = k * taps + tap, array(contracted * taps * columns), array(rows * columns)
    operands = X[i * contracted * taps + inner], right[inner * columns + j]
    body = (Fold((sums[i * columns + j],), operands, sum_of_products(I32)),)
    for each, dependence in (j, PARALLEL), (tap, REDUCTION), (k, REDUCTION), (i, PARALLEL):
        body = (For(each, body, dependence, binding=Binding.PRODUCT),)
    return body[0]


@seeded
@given(st.integers(2, 5), st.integers(2, 5), st.integers(2, 9), tiles)
def test_tiles_give_the_same_sums(rows, contracted, columns, tile):
    loop = product(rows, contracted, columns)

    body = tiled(as_contraction(loop), tile)

    assert_equivalent([loop], body)
    assert [x.size for x in allocated(body) if x.name == "partial"] == [min(tile.rows, rows)]
    assert sum(x.name == "panel" for x in allocated(body)) == tile.packs_left + tile.packs_right


def test_a_loop_that_is_no_product_is_refused():
    i, j = axis(3), axis(4)
    for loop in counting(4), For(i, (For(j, (fold(array(3)[i], X[j]),), REDUCTION),)):
        with refused():
            as_contraction(loop)


def test_a_product_that_contracts_nothing_is_refused():
    with refused():
        tiled(replace(as_contraction(product(2, 2, 2)), contracted=()), RegisterTile(1, 1, 4, 8))


@pytest.mark.parametrize("field", ["rows", "vectors", "width"])
def test_an_empty_tile_is_refused(field):
    with refused():
        tiled(as_contraction(product(2, 2, 2)), replace(RegisterTile(1, 1, 4, 8), **{field: 0}))
