"""Lets the same code run with the ticks in PostgreSQL or in ClickHouse."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, cast

import psycopg

if TYPE_CHECKING:
    from store.clickhouse import ClickHouse


class Linked(psycopg.Connection[Any]):
    """A connection whose ticks may be in ClickHouse."""

    clickhouse: ClickHouse | None = None


def or_clickhouse[**P, T](
    function: Callable[Concatenate[psycopg.Connection[Any], P], T],
) -> Callable[Concatenate[psycopg.Connection[Any], P], T]:
    """Mark a function that touches ticks. Where ClickHouse has them, its method of the same name runs instead."""

    @functools.wraps(function)
    def either(connection: psycopg.Connection[Any], /, *arguments: P.args, **options: P.kwargs) -> T:
        other = getattr(connection, "clickhouse", None)
        return cast(T, (getattr(other, function.__name__) if other else function)(connection, *arguments, **options))

    return either
