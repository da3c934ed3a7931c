//! A statement with its parameters, which are already in their binary form.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use serde::Serialize;
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

use crate::model::Error;

pub struct Request {
    pub sql: Arc<str>,
    pub params: Vec<Param>,
    /// The same text will be sent again, and one plan suits all its parameters.
    pub reused: bool,
    pub unmet: Option<Error>,
}

impl Request {
    pub fn once(sql: impl Into<Arc<str>>, params: impl Into<Vec<Param>>) -> Self {
        Self {
            sql: sql.into(),
            params: params.into(),
            reused: false,
            unmet: None,
        }
    }

    pub fn reused(sql: impl Into<Arc<str>>, params: impl Into<Vec<Param>>) -> Self {
        Self {
            reused: true,
            ..Self::once(sql, params)
        }
    }

    /// For a statement that ends in a [`requirement`]: the error if that is not met.
    pub fn or(self, unmet: Error) -> Self {
        Self {
            unmet: Some(unmet),
            ..self
        }
    }

    pub fn bytes(&self) -> usize {
        let values = self.params.iter().flat_map(|param| &param.value);
        self.sql.len() + values.map(Bytes::len).sum::<usize>()
    }
}

/// A query that aborts the transaction unless `condition` holds, so that a `COMMIT` can be sent
/// behind it at once. Plain SQL cannot raise an error, but it can divide by zero.
pub fn requirement(condition: &str) -> String {
    format!("select /* a check by graphtap */ 1 / (({condition}) is true)::int")
}

#[derive(Debug, Clone)]
pub struct Param {
    pub ty: Type,
    value: Option<Bytes>,
}

impl Param {
    pub fn new(ty: Type, value: Option<Vec<u8>>) -> Self {
        let value = value.map(Bytes::from);
        Self { ty, value }
    }

    pub fn text(text: &str) -> Self {
        Self::optional_text(Some(text))
    }

    pub fn optional_text(text: Option<&str>) -> Self {
        Self::new(Type::TEXT, text.map(Vec::from))
    }

    pub fn int8(number: i64) -> Self {
        Self::new(Type::INT8, Some(number.to_be_bytes().into()))
    }

    pub fn json(value: &impl Serialize) -> Self {
        Self::new(Type::JSON, serde_json::to_vec(value).ok())
    }
}

impl ToSql for Param {
    fn to_sql(
        &self,
        _: &Type,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        let Some(value) = &self.value else {
            return Ok(IsNull::Yes);
        };
        out.extend_from_slice(value);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}
