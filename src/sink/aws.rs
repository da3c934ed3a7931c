//! AWS credentials, for the sinks that sign their requests with them.

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};

use crate::model::{Error, Result};

/// AWS's variables. An instance's metadata service is asked only if one of them names it.
pub fn from_environment(service: &str) -> Result<AmazonS3Builder> {
    let builder = AmazonS3Builder::from_env();
    let ways: [&[Key]; 5] = [
        &[Key::AccessKeyId],
        &[Key::WebIdentityTokenFile, Key::RoleArn],
        &[Key::ContainerCredentialsRelativeUri],
        &[
            Key::ContainerCredentialsFullUri,
            Key::ContainerAuthorizationTokenFile,
        ],
        &[Key::MetadataEndpoint],
    ];
    if ways.iter().any(|keys| {
        keys.iter()
            .all(|key| builder.get_config_value(key).is_some())
    }) {
        return Ok(builder);
    }
    let cause = format!("there are no credentials for {service}");
    Err(Error::definite(cause).remedy(
        "give the sink a `secret_name`, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    ))
}

/// Whether the text could be a region or an error's code, and so may be shown.
pub fn is_name(text: &str) -> bool {
    text.len() <= 64
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || ".-".contains(c))
}
