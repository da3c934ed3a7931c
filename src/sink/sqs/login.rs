//! Whose credentials sign the requests, and for which region.

use std::sync::Arc;

use object_store::StaticCredentialProvider;
use object_store::aws::{AmazonS3ConfigKey, AwsCredential, AwsCredentialProvider};
use serde::Deserialize;
use url::Url;

use crate::config::{Credentials, Secret, SecretUrl};
use crate::model::{Error, Result, causes};
use crate::sink::aws;

pub struct Login {
    pub credentials: AwsCredentialProvider,
    pub region: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Keys {
    #[serde(alias = "accessKeyId")]
    access_key: String,
    secret_access_key: String,
    session_token: Option<String>,
    region: Option<String>,
}

impl Credentials for Keys {
    const TYPE: &str = "sqs";
    const REMEDY: &str = "write it as sqs://KEY:SECRET@REGION, or as JSON with `accessKey`, \
        `secretAccessKey` and `region`";

    fn url_fields(url: &SecretUrl) -> Option<Vec<(&'static str, String)>> {
        (url.scheme == "sqs").then(|| {
            vec![
                ("accessKey", url.user.clone()),
                ("secretAccessKey", url.password.clone()),
                ("region", url.hosts.clone()),
            ]
        })
    }
}

impl Login {
    pub fn new(secret: Option<&Secret>, queue: &Url) -> Result<Self> {
        let (credentials, region) = match secret {
            Some(secret) => from_secret(secret)?,
            None => from_environment()?,
        };
        // AWS takes no other region than the address's, and its imitations take any.
        let region = region_in(queue).or(region);
        Ok(Self {
            credentials,
            region: region.unwrap_or_else(|| "us-east-1".into()),
        })
    }
}

fn from_secret(secret: &Secret) -> Result<(AwsCredentialProvider, Option<String>)> {
    let keys = Keys::parse(secret)?;
    let credential = AwsCredential {
        key_id: keys.access_key,
        secret_key: keys.secret_access_key,
        token: keys.session_token,
    };
    let provider = StaticCredentialProvider::new(credential);
    Ok((Arc::new(provider), keys.region))
}

/// The library hands out its renewing credentials only as part of a bucket's client.
fn from_environment() -> Result<(AwsCredentialProvider, Option<String>)> {
    let builder = aws::from_environment("SQS")?.with_bucket_name("unused");
    let region = builder.get_config_value(&AmazonS3ConfigKey::Region);
    let client = builder.build();
    let client = client.map_err(|error| Error::definite(causes(&error)))?;
    Ok((client.credentials().clone(), region))
}

fn region_in(queue: &Url) -> Option<String> {
    let labels = Vec::from_iter(queue.host_str()?.split('.'));
    labels.windows(3).find_map(|labels| match labels {
        ["sqs" | "sqs-fips", region, "amazonaws" | "vpce" | "api"] => Some((*region).into()),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_addresses_region_comes_before_the_secrets() {
        let secret = Secret::new("sqs://id:key@ap-south-1");
        for (host, region) in [
            ("sqs.eu-west-2.amazonaws.com", "eu-west-2"),
            ("vpce-1a.sqs.us-west-1.vpce.amazonaws.com", "us-west-1"),
            ("localhost:9324", "ap-south-1"),
        ] {
            let queue = format!("https://{host}/1/q").parse().unwrap();
            assert_eq!(Login::new(Some(&secret), &queue).unwrap().region, region);
        }
    }
}
