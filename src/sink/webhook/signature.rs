//! Signatures by the Standard Webhooks convention.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::config::Secret;
use crate::model::{Error, Result};

/// Has two keys while one replaces the other. A receiver accepts a signature by either.
pub struct Signer(Vec<Hmac<Sha256>>);

impl Signer {
    pub fn new(secret: &Secret) -> Result<Self> {
        let keys = secret.expose().split_whitespace().map(|key| {
            let key = STANDARD.decode(key.trim_start_matches("whsec_")).ok();
            Hmac::new_from_slice(&key.filter(|key| !key.is_empty())?).ok()
        });
        keys.collect::<Option<_>>().map(Self).ok_or_else(|| {
            Error::definite("the signing secret is not `whsec_` and base64")
                .remedy("make one with: echo whsec_$(openssl rand -base64 32)")
        })
    }

    /// The value of `webhook-signature`.
    pub fn sign(&self, id: &str, timestamp: i64, body: &[u8]) -> String {
        let signatures = self.0.iter().map(|key| {
            let signed = key
                .clone()
                .chain_update(format!("{id}.{timestamp}."))
                .chain_update(body);
            format!("v1,{}", STANDARD.encode(signed.finalize().into_bytes()))
        });
        Vec::from_iter(signatures).join(" ")
    }
}
