use std::fmt;

/// The network that a row came from.
pub const CHAIN_COLUMN: &str = "_gs_chain";
/// The feed's id, a dash, and a digest of the row's key.
pub const GID_COLUMN: &str = "_gs_gid";

/// graph-node's value types. Enums are `Text`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scalar {
    Boolean,
    Int,
    Int8,
    BigInt,
    BigDecimal,
    Text,
    Bytes,
    Timestamp,
}

impl Scalar {
    /// Part of stored fingerprints, so it must never change.
    fn name(self) -> &'static str {
        match self {
            Self::Boolean => "Boolean",
            Self::Int => "Int",
            Self::Int8 => "Int8",
            Self::BigInt => "BigInt",
            Self::BigDecimal => "BigDecimal",
            Self::Text => "Text",
            Self::Bytes => "Bytes",
            Self::Timestamp => "Timestamp",
        }
    }

    /// The Postgres type whose binary form a value of this type has.
    pub fn postgres_name(self) -> &'static str {
        match self {
            Self::Boolean => "boolean",
            Self::Int => "integer",
            Self::Int8 => "bigint",
            Self::BigInt | Self::BigDecimal => "numeric",
            Self::Text => "text",
            Self::Bytes => "bytea",
            Self::Timestamp => "timestamp with time zone",
        }
    }

    /// The built-in OIDs of that type and of its array type.
    pub fn postgres_oids(self) -> (u32, u32) {
        match self {
            Self::Boolean => (16, 1000),
            Self::Int => (23, 1007),
            Self::Int8 => (20, 1016),
            Self::BigInt | Self::BigDecimal => (1700, 1231),
            Self::Text => (25, 1009),
            Self::Bytes => (17, 1001),
            Self::Timestamp => (1184, 1185),
        }
    }
}

/// A scalar, or a flat list of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Type {
    pub scalar: Scalar,
    pub list: bool,
}

impl Type {
    pub const fn of(scalar: Scalar) -> Self {
        Self {
            scalar,
            list: false,
        }
    }

    pub const fn list_of(scalar: Scalar) -> Self {
        Self { scalar, list: true }
    }

    pub fn postgres_name(self) -> String {
        format!(
            "{}{}",
            self.scalar.postgres_name(),
            if self.list { "[]" } else { "" }
        )
    }

    pub fn postgres_oid(self) -> u32 {
        let (plain, array) = self.scalar.postgres_oids();
        if self.list { array } else { plain }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.list {
            write!(f, "[{}]", self.scalar.name())
        } else {
            f.write_str(self.scalar.name())
        }
    }
}

/// Any column may hold NULL, except in a key.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Column {
    pub name: String,
    pub ty: Type,
}

impl Column {
    pub fn new(name: impl Into<String>, ty: Type) -> Self {
        Self {
            name: name.into(),
            ty,
        }
    }
}

/// The columns of the rows that a sink receives. The last one is always [`GID_COLUMN`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Shape {
    pub columns: Vec<Column>,
    /// The key as the pipeline file gives it, as indexes into `columns`.
    pub key: Vec<usize>,
    /// Whether the key is a bare `id` or `vid`, which takes in `_gs_gid` where feeds share a target.
    pub widens: bool,
}

impl Shape {
    pub fn gid(&self) -> usize {
        self.columns.len().saturating_sub(1)
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    /// The key of a target that has several feeds (`shared`) or one.
    pub fn key_when(&self, shared: bool) -> Vec<usize> {
        let gid = (shared && self.widens).then(|| self.gid());
        self.key.iter().copied().chain(gid).collect()
    }
}
