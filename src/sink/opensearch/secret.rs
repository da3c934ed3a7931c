//! Where the cluster is, and how to log in.

use serde::Deserialize;
use url::Url;

use crate::config::{Credentials, Secret, SecretUrl};
use crate::model::Result;

/// The fields of Goldsky's JSON.
#[derive(Default, Deserialize)]
struct Fields {
    host: Option<String>,
    username: Option<String>,
    password: Option<String>,
}

impl Credentials for Fields {
    const TYPE: &str = "opensearch";
    const REMEDY: &str = "write it as https://USER:PASSWORD@HOST:9200, or as JSON with `host` \
        (such a URL), `username` and `password`";
}

#[derive(Deserialize)]
#[serde(transparent)]
struct ElasticFields(Fields);

impl Credentials for ElasticFields {
    const TYPE: &str = "elasticSearch";
    const REMEDY: &str = Fields::REMEDY;
}

pub struct Login {
    /// Holds no secret.
    pub address: Url,
    pub user: Option<String>,
    pub password: Option<String>,
}

impl Login {
    pub fn parse(secret: &Secret, is_elastic: bool) -> Result<Self> {
        let unusable = Fields::unusable;
        let fields = match secret.is_json() {
            true if is_elastic => ElasticFields::parse(secret)?.0,
            true => Fields::parse(secret)?,
            false => Fields {
                host: Some(secret.expose().into()),
                ..Fields::default()
            },
        };
        let host = fields.host;
        let host = host.ok_or_else(|| unusable("the key `host` is missing"))?;
        let url = SecretUrl::parse(&host).map_err(|cause| unusable(&cause))?;
        if !matches!(&*url.scheme, "http" | "https") {
            return Err(unusable("its scheme is not http or https"));
        }
        if !url.parameters.is_empty() {
            return Err(unusable("its URL takes no parameters"));
        }
        let address = url.host().and(Url::parse(&url.address()).ok());
        let given = |part: String| Some(part).filter(|part| !part.is_empty());
        Ok(Self {
            address: address.ok_or_else(|| unusable("it must name one host"))?,
            user: fields.username.or(given(url.user)),
            password: fields.password.or(given(url.password)),
        })
    }
}
