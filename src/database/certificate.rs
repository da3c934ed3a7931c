//! Checks a server's certificate as libpq does.
//!
//! rustls follows the web's rules. Those refuse three things that the commands in Postgres's manual
//! make, and that libpq accepts from an authority named in `sslrootcert`: a self-signed certificate
//! that is its own authority, an X.509 version 1 certificate, and a host name that is only in the
//! subject's common name.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{
    CertificateDer, ServerName, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, UnixTime,
};
use rustls::{CertificateError, DigitallySignedStruct, OtherError, SignatureScheme};
use sha2::{Digest, Sha256, Sha384, Sha512};
use webpki::{
    CertRevocationList, EndEntityCert, KeyUsage, RawPublicKeyEntity, RevocationOptionsBuilder,
};
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::oid::db::rfc5912::{
    ECDSA_WITH_SHA_256, ECDSA_WITH_SHA_384, ECDSA_WITH_SHA_512, SHA_1_WITH_RSA_ENCRYPTION,
    SHA_256_WITH_RSA_ENCRYPTION, SHA_384_WITH_RSA_ENCRYPTION, SHA_512_WITH_RSA_ENCRYPTION,
};
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::{Certificate, Version};

type Algorithms = &'static [&'static dyn SignatureVerificationAlgorithm];

#[derive(Debug)]
pub struct Trust {
    pub roots: Vec<CertificateDer<'static>>,
    /// Whether the roots are the user's own, rather than the system's.
    pub is_private: bool,
    pub revocations: Vec<CertRevocationList<'static>>,
    pub checks_name: bool,
}

#[derive(Debug)]
pub struct Verifier {
    /// Without it, any certificate will do.
    pub trust: Option<Trust>,
    pub binds_channel: bool,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl Trust {
    fn verify_issuer(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
        algorithms: Algorithms,
    ) -> Result<(), webpki::Error> {
        let certificate = parse(der)?;
        let fields = &certificate.tbs_certificate;
        let is_root = self.roots.contains(der);
        if !(self.is_private && (is_root || fields.version == Version::V1)) {
            return self.verify_chain(der, intermediates, now, algorithms);
        }
        let [not_before, not_after] = [fields.validity.not_before, fields.validity.not_after]
            .map(|time| UnixTime::since_unix_epoch(time.to_unix_duration()));
        let time = now;
        if time < not_before {
            return Err(webpki::Error::CertNotValidYet { time, not_before });
        } else if time > not_after {
            return Err(webpki::Error::CertExpired { time, not_after });
        }
        for list in &self.revocations {
            if list.find_serial(fields.serial_number.as_bytes())?.is_some() {
                return Err(webpki::Error::CertRevoked);
            }
        }
        let signed = fields.to_der().map_err(|_| webpki::Error::BadDer)?;
        let is_issuer = |root: Certificate| {
            root.tbs_certificate.subject == fields.issuer
                && has_signed(
                    &root,
                    &signed,
                    certificate.signature.raw_bytes(),
                    algorithms,
                )
        };
        let is_trusted = is_root || self.roots.iter().flat_map(parse).any(is_issuer);
        is_trusted.then_some(()).ok_or(webpki::Error::UnknownIssuer)
    }

    fn verify_chain(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
        algorithms: Algorithms,
    ) -> Result<(), webpki::Error> {
        let anchors = Vec::from_iter(self.roots.iter().flat_map(webpki::anchor_from_trusted_cert));
        let lists = Vec::from_iter(&self.revocations);
        let revocation = RevocationOptionsBuilder::new(&lists).map(|options| options.build());
        let usage = KeyUsage::server_auth();
        EndEntityCert::try_from(der)?
            .verify_for_usage(
                algorithms,
                &anchors,
                intermediates,
                now,
                usage,
                revocation.ok(),
                None,
            )
            .map(drop)
    }

    fn verify_name(
        &self,
        der: &CertificateDer<'_>,
        name: &ServerName<'_>,
    ) -> Result<(), webpki::Error> {
        if self.is_private && has_common_name(&parse(der)?, name) {
            return Ok(());
        }
        EndEntityCert::try_from(der)?.verify_is_valid_for_subject_name(name)
    }
}

/// The hash that `tls-server-end-point` channel binding takes: the one in the certificate's own
/// signature, but no weaker than SHA-256.
pub fn hash(der: &CertificateDer<'_>) -> Option<Vec<u8>> {
    Some(match parse(der).ok()?.signature_algorithm.oid {
        SHA_1_WITH_RSA_ENCRYPTION | SHA_256_WITH_RSA_ENCRYPTION | ECDSA_WITH_SHA_256 => {
            Sha256::digest(der).to_vec()
        }
        SHA_384_WITH_RSA_ENCRYPTION | ECDSA_WITH_SHA_384 => Sha384::digest(der).to_vec(),
        SHA_512_WITH_RSA_ENCRYPTION | ECDSA_WITH_SHA_512 => Sha512::digest(der).to_vec(),
        _ => return None,
    })
}

fn parse(der: &CertificateDer<'_>) -> Result<Certificate, webpki::Error> {
    Certificate::from_der(der).map_err(|_| webpki::Error::BadDer)
}

fn public_key(certificate: &Certificate) -> SubjectPublicKeyInfoDer<'static> {
    let key = certificate.tbs_certificate.subject_public_key_info.to_der();
    key.unwrap_or_default().into()
}

/// The common name counts only where no alternative name is of the host's kind.
fn has_common_name(certificate: &Certificate, host: &ServerName<'_>) -> bool {
    let fields = &certificate.tbs_certificate;
    let Ok(alternatives) = fields.get::<SubjectAltName>() else {
        return false;
    };
    let is_ip = matches!(host, ServerName::IpAddress(_));
    let is_of_kind = |name: &GeneralName| match name {
        GeneralName::IpAddress(_) => is_ip,
        GeneralName::DnsName(_) => !is_ip,
        _ => false,
    };
    if alternatives.is_some_and(|(_, names)| names.0.iter().any(is_of_kind)) {
        return false;
    }
    let host = host.to_str();
    let wildcard = host
        .split_once('.')
        .map(|(_, domain)| format!("*.{domain}"));
    let mut attributes = fields.subject.0.iter().flat_map(|part| part.0.iter());
    let common = attributes.find(|attribute| attribute.oid == COMMON_NAME);
    common.is_some_and(|common| {
        let is = |name: &str| common.value.value().eq_ignore_ascii_case(name.as_bytes());
        is(&host) || !is_ip && wildcard.is_some_and(|wildcard| is(&wildcard))
    })
}

fn has_signed(
    signer: &Certificate,
    message: &[u8],
    signature: &[u8],
    algorithms: Algorithms,
) -> bool {
    let key = public_key(signer);
    RawPublicKeyEntity::try_from(&key).is_ok_and(|key| {
        (algorithms.iter())
            .any(|algorithm| key.verify_signature(*algorithm, message, signature).is_ok())
    })
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let invalid = |error| CertificateError::Other(OtherError(Arc::new(error)));
        if let Some(trust) = &self.trust {
            (trust.verify_issuer(certificate, intermediates, now, self.algorithms.all))
                .map_err(invalid)?;
            if trust.checks_name {
                trust.verify_name(certificate, name).map_err(invalid)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        // Where nothing rests on the certificate, even one that cannot be parsed will do.
        let matters = self.trust.is_some() || self.binds_channel;
        let mut schemes = self.algorithms.mapping.iter();
        let is_valid = schemes.any(|(scheme, algorithms)| {
            *scheme == signature.scheme
                && parse(certificate).is_ok_and(|signer| {
                    has_signed(&signer, message, signature.signature(), algorithms)
                })
        });
        match is_valid || !matters {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.trust.is_none() && !self.binds_channel {
            return Ok(HandshakeSignatureValid::assertion());
        }
        let signer = parse(certificate).map_err(|_| CertificateError::BadEncoding)?;
        let key = public_key(&signer);
        rustls::crypto::verify_tls13_signature_with_raw_key(
            message,
            &key,
            signature,
            &self.algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
