//! The TLS settings of an address, and the files that they name.

use std::fmt::Display;
use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::ClientConfig;
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use tokio_rustls::TlsConnector;
use webpki::{CertRevocationList, OwnedCertRevocationList};

use super::certificate::{Trust, Verifier};
use crate::model::{Error, Result, printable};

/// libpq's `sslmode`, from weakest to strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(PartialEq, Eq)]
pub struct Tls {
    pub mode: Mode,
    /// A file of trusted certificates. Without one, the system's are trusted.
    pub roots: Option<String>,
    pub revocations: Option<String>,
    pub revocations_folder: Option<String>,
    /// The files of a client certificate and of its key.
    pub identity: Option<(String, String)>,
    /// Whether the handshake starts without asking the server first.
    pub direct: bool,
    /// Whether the handshake names the host (SNI).
    pub sends_name: bool,
    /// 2 stands for TLS 1.2, and 3 for TLS 1.3.
    pub versions: RangeInclusive<u8>,
}

impl Tls {
    /// Reads the files anew, so that a reconnect picks up renewed certificates.
    pub fn connector(&self, binds_channel: bool) -> Result<TlsConnector> {
        let provider = Arc::new(crypto::aws_lc_rs::default_provider());
        let verifier = Verifier {
            trust: (self.mode >= Mode::VerifyCa)
                .then(|| self.trust())
                .transpose()?,
            binds_channel,
            algorithms: provider.signature_verification_algorithms,
        };
        let versions = [(2, &TLS12), (3, &TLS13)].into_iter();
        let versions =
            versions.filter_map(|(n, version)| self.versions.contains(&n).then_some(version));
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&Vec::from_iter(versions))
            .map_err(|error| Error::definite(format!("TLS cannot be set up: {error}")))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match &self.identity {
            // `with_client_auth_cert` would refuse an X.509 version 1 certificate, which is what
            // the commands in Postgres's manual make.
            Some((certificate, key)) => builder.with_client_cert_resolver(Arc::new(
                SingleCertAndKey::from(identity(certificate, key, &provider)?),
            )),
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        config.enable_sni = self.sends_name;
        Ok(Arc::new(config).into())
    }

    fn trust(&self) -> Result<Trust> {
        let mut lists = Vec::from_iter(self.revocations.iter().map(PathBuf::from));
        if let Some(folder) = &self.revocations_folder {
            let entries = fs::read_dir(folder).map_err(|error| unreadable(folder, error))?;
            // `openssl rehash` names the lists HASH.r0, HASH.r1 and so on.
            let is_list = |path: &PathBuf| {
                let extension = path.extension().and_then(|extension| extension.to_str());
                let number = extension.and_then(|extension| extension.strip_prefix('r'));
                number.is_some_and(|number| number.parse::<u32>().is_ok())
            };
            lists.extend(entries.flatten().map(|entry| entry.path()).filter(is_list));
        }
        let mut revocations = Vec::new();
        for path in &lists {
            for list in pem_items::<CertificateRevocationListDer<'_>>(path)? {
                let list = OwnedCertRevocationList::from_der(&list);
                revocations.push(CertRevocationList::from(
                    list.map_err(|error| unreadable(path, error))?,
                ));
            }
        }
        Ok(Trust {
            roots: match &self.roots {
                Some(path) => pem_items(path)?,
                None => rustls_native_certs::load_native_certs().certs,
            },
            is_private: self.roots.is_some(),
            revocations,
            checks_name: self.mode == Mode::VerifyFull,
        })
    }
}

fn identity(certificate: &str, key_file: &str, provider: &CryptoProvider) -> Result<CertifiedKey> {
    let chain: Vec<CertificateDer<'static>> = pem_items(certificate)?;
    let bytes = fs::read(key_file).map_err(|error| unreadable(key_file, error))?;
    let key = PrivateKeyDer::from_pem_slice(&bytes).or_else(|_| PrivateKeyDer::try_from(bytes));
    let key = key
        .ok()
        .and_then(|key| provider.key_provider.load_private_key(key).ok());
    let key = key.ok_or_else(|| {
        unreadable(key_file, "it holds no private key, or an encrypted one").remedy(
            "give the key as sslkey=FILE; `openssl pkey -in OLD -out NEW` removes a password from it",
        )
    })?;
    Ok(CertifiedKey::new(chain, key))
}

fn pem_items<T: PemObject>(path: impl AsRef<Path> + Copy) -> Result<Vec<T>> {
    match T::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<T>, _>>) {
        Ok(items) if items.is_empty() => Err(unreadable(path, "it has nothing of that kind")),
        items => items.map_err(|error| unreadable(path, error)),
    }
}

fn unreadable(path: impl AsRef<Path>, error: impl Display) -> Error {
    let path = path.as_ref().display();
    Error::definite(printable(&format!("cannot use {path}: {error}")))
        .remedy("sslrootcert, sslcrl, sslcert and sslkey name readable PEM files")
}
