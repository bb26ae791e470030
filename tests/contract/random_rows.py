"""Tables with every column type, and seeded random transactions on them."""

import json
import uuid

from tillerman_mysql.connection import quote

_LETTERS = "aAbBzZ éÉß'\\\"%_\0\n"
_SET_MEMBERS = ",".join(f"'m{number}'" for number in range(64))
_ENUM_MEMBERS = ",".join(f"'m{number}'" for number in range(300))


def _integer(low, high):
    return lambda rng: str(rng.choice([low, high, high - 1, rng.randint(low, high), rng.randint(low, high)]))


def _decimal(whole, fraction):
    return lambda rng: f"{rng.choice('+-')}{rng.randrange(10**whole)}.{rng.randrange(10**fraction):0{fraction}}"


def _real(exponent):
    return lambda rng: f"{rng.uniform(-9, 9)!r}e{rng.randint(-exponent, exponent)}"


def _text(longest, letters=_LETTERS + "😀日"):
    return lambda rng: quote("".join(rng.choices(letters, k=rng.choice([0, longest, rng.randint(0, longest)]))))


def _bytes(longest):
    return lambda rng: f"X'{rng.randbytes(rng.choice([0, longest, rng.randint(0, longest)])).hex()}'"


def _date(rng):
    return f"{rng.randint(1971, 2037)}-{rng.randint(1, 12)}-{rng.randint(1, 28)}"


def _time(rng, hours=23):
    return f"{rng.randint(0, hours)}:{rng.randint(0, 59)}:{rng.randint(0, 59)}.{rng.randrange(10**6):06}"


def _moment(rng):
    return quote(rng.choice(["0000-00-00 00:00:00", *[f"{_date(rng)} {_time(rng)}"] * 5]))


def _document(rng):
    return quote(json.dumps({"n": rng.random(), "list": [rng.randrange(2**63), None, "é" * rng.randint(0, 300)]}))


def _shape(form):
    return lambda rng: f"ST_GeomFromText('{form.format(f'{rng.random()} {rng.random()}')}')"


# Each type, and a function from a random generator to a value in SQL. These can be a primary key.
_KEY_TYPES = {
    **{
        f"{name}{sign}": _integer(low, low + 2**bits - 1)
        for name, bits in (("TINYINT", 8), ("SMALLINT", 16), ("MEDIUMINT", 24), ("INT", 32), ("BIGINT", 64))
        for sign, low in (("", -(2 ** (bits - 1))), (" UNSIGNED", 0))
    },
    "INT(8) ZEROFILL": _integer(0, 999),
    "DECIMAL(65,30)": _decimal(35, 30),
    "DECIMAL(11,4)": _decimal(7, 4),
    "DECIMAL(9,0)": _integer(-999, 999),
    "FLOAT": _real(30),
    "FLOAT(9,3)": _decimal(5, 3),
    "DOUBLE": _real(300),
    **{f"BIT({bits})": _integer(0, 2**bits - 1) for bits in (1, 13, 64)},
    "YEAR": _integer(1901, 2155),
    "DATE": lambda rng: quote(_date(rng)),
    **{f"TIME({digits})": lambda rng: quote(rng.choice(["", "-"]) + _time(rng, 837)) for digits in (0, 1, 4, 6)},
    **{f"{name}({digits})": _moment for name in ("DATETIME", "TIMESTAMP") for digits in (0, 3, 6)},
    "CHAR(4) CHARACTER SET latin1": _text(4, _LETTERS),
    "CHAR(100)": _text(100),
    "VARCHAR(3)": _text(3, "aAé "),
    "VARCHAR(300) COLLATE utf8mb4_bin": _text(300),
    "VARCHAR(20) CHARACTER SET utf16": _text(20),
    "VARCHAR(255) CHARACTER SET latin1": _text(255, _LETTERS),
    "BINARY(5)": _bytes(5),
    "VARBINARY(256)": _bytes(256),
    "ENUM('2','it''s','1')": _integer(1, 3),
    f"ENUM({_ENUM_MEMBERS})": _integer(1, 300),
    "SET('a','b','c')": _integer(0, 7),
    f"SET({_SET_MEMBERS})": _integer(0, 2**64 - 1),
}
_MARIADB_KEY_TYPES = {
    "UUID": lambda rng: quote(str(uuid.UUID(int=rng.getrandbits(128), version=rng.choice([1, 4])))),
    "INET4": lambda rng: quote(f"192.0.{rng.randrange(3)}.{rng.randrange(3)}"),
    "INET6": lambda rng: quote(f"2001:db8::{rng.randrange(2**16):x}"),
}
_OTHER_TYPES = {
    **{f"{size}BLOB": _bytes(most) for size, most in (("TINY", 255), ("", 999), ("MEDIUM", 70_000), ("LONG", 99))},
    **{f"{size}TEXT": _text(most) for size, most in (("TINY", 60), ("", 999), ("MEDIUM", 99), ("LONG", 99))},
    "JSON": _document,
    "GEOMETRY": _shape("POINT({})"),
    "POINT": _shape("POINT({})"),
    "LINESTRING": _shape("LINESTRING(0 0, {})"),
    "POLYGON": _shape("POLYGON((0 0, 2 0, {}, 0 0))"),
    "MULTIPOINT": _shape("MULTIPOINT(0 0, {})"),
    "MULTILINESTRING": _shape("MULTILINESTRING((0 0, {}))"),
    "MULTIPOLYGON": _shape("MULTIPOLYGON(((0 0, 2 0, {}, 0 0)))"),
    "GEOMETRYCOLLECTION": _shape("GEOMETRYCOLLECTION(POINT({}))"),
}
_MARIADB_OTHER_TYPES = {"TEXT COMPRESSED": _text(999, "ab"), "VARCHAR(255) COMPRESSED CHARSET latin1": _text(255, "ab")}


class RandomTables:
    """One table with every type, tables whose primary keys have each type, and a table that triggers fill."""

    def __init__(self, is_mysql):
        self._is_mysql = is_mysql
        key_types = _KEY_TYPES | ({} if is_mysql else _MARIADB_KEY_TYPES)
        self._values = key_types | _OTHER_TYPES | ({} if is_mysql else _MARIADB_OTHER_TYPES)
        # Each table's columns, with their types. Those whose names begin with k are its primary key.
        self._tables = {"wide": {"k": "INT"} | {f"c{number}": kind for number, kind in enumerate(self._values)}}
        for first in range(0, len(key_types), 4):
            keys = {f"k{number}": kind for number, kind in enumerate(list(key_types)[first : first + 4])}
            self._tables[f"keyed{first}"] = keys | {"c": "INT"}

    def create(self):
        yield "CREATE TABLE audit (id INT AUTO_INCREMENT PRIMARY KEY, what VARCHAR(9), at DATETIME(6) DEFAULT NOW(6))"
        # Each server keeps one kind of index in a hidden column.
        hidden = "INDEX ((edits + 1))" if self._is_mysql else "long_key TEXT DEFAULT (UUID()), UNIQUE (long_key)"
        for name, columns in self._tables.items():
            keys = ", ".join(column for column in columns if column.startswith("k"))
            yield (
                f"CREATE TABLE {name} ({', '.join(f'{column} {kind}' for column, kind in columns.items())},"
                " edits INT NOT NULL DEFAULT 0, worked_out BIGINT AS (edits * 2) VIRTUAL,"
                " kept BIGINT AS (edits * 3) STORED, unseen INT DEFAULT 7 INVISIBLE,"
                " changed_at TIMESTAMP(6) NOT NULL DEFAULT NOW(6) ON UPDATE NOW(6),"
                f" PRIMARY KEY ({keys}), INDEX (worked_out){f', {hidden}' * (name == 'wide')})"
                + " PARTITION BY KEY () PARTITIONS 3"
                * (name == "keyed0")
            )
        yield "CREATE TRIGGER counts BEFORE UPDATE ON wide FOR EACH ROW SET NEW.edits = OLD.edits + 1"
        for verb in ("INSERT", "UPDATE", "DELETE"):
            yield f"CREATE TRIGGER on_{verb} AFTER {verb} ON wide FOR EACH ROW INSERT audit (what) VALUES ('{verb}')"

    def fill(self, rng):
        return [self._insert(rng, "REPLACE", name) for name in self._tables for _ in range(4)]

    def transaction(self, rng):
        statements = [self._statement(rng) for _ in range(rng.randint(1, 5))]
        if rng.random() < 0.2:
            statements += ["SAVEPOINT half", self._statement(rng), "ROLLBACK TO half", self._statement(rng)]
        return ["BEGIN", *statements, "COMMIT"]

    def _statement(self, rng):
        name = rng.choice(["wide", rng.choice(list(self._tables))])
        columns = self._tables[name]
        some_rows = f"ORDER BY RAND({rng.randrange(999)}) LIMIT {rng.randint(1, 3)}"
        changed = rng.sample(list(columns), rng.randint(1, min(len(columns), 12)))
        values = ", ".join(f"{column} = {self._value(rng, column, columns[column])}" for column in changed)
        return rng.choice(
            [
                self._insert(rng, "REPLACE", name),
                self._insert(rng, "INSERT", name) + " ON DUPLICATE KEY UPDATE unseen = unseen + 1",
                f"UPDATE IGNORE {name} SET {values} {some_rows}",
                f"UPDATE {name} SET unseen = unseen + 1 {some_rows}",
                f"DELETE FROM {name} ORDER BY RAND({rng.randrange(999)}) LIMIT 1",
            ]
        )

    def _insert(self, rng, verb, name):
        columns = self._tables[name]
        values = ", ".join(self._value(rng, column, kind) for column, kind in columns.items())
        return f"{verb} INTO {name} ({', '.join(columns)}) VALUES ({values})"

    def _value(self, rng, column, kind):
        return "NULL" if not column.startswith("k") and rng.random() < 0.15 else self._values[kind](rng)
