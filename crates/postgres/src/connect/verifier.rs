//! Checks as much of a server's certificate as `sslmode` asks for.
//!
//! PostgreSQL's manual has people make certificates that a browser would refuse: ones that are their
//! own authority, that name the host only in the common name, or that are X.509 version 1.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{
    WebPkiServerVerifier, verify_server_cert_signed_by_trust_anchor, verify_server_name,
};
use rustls::crypto::{
    WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use sendoff_core::certificate::{check_dates, common_names, fields};
use x509_cert::der::Encode;

/// The contents of `sslrootcert`.
#[derive(Debug)]
pub(super) struct Roots {
    pub(super) store: RootCertStore,
    pub(super) certificates: Vec<CertificateDer<'static>>,
    /// Checks a chain against the revocation lists too, if there are any.
    pub(super) with_lists: Option<Arc<WebPkiServerVerifier>>,
}

#[derive(Debug)]
pub(super) struct Verifier {
    /// Without roots, any certificate will do.
    pub(super) roots: Option<Roots>,
    pub(super) check_name: bool,
    pub(super) algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(roots) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        let (parsed, fields) = (ParsedCertificate::try_from(certificate)?, fields(certificate)?);
        if roots.certificates.contains(certificate) {
            check_dates(&fields, now)?;
        } else if let Some(verifier) = &roots.with_lists {
            use CertificateError::{NotValidForName, NotValidForNameContext};
            match verifier.verify_server_cert(certificate, intermediates, host, &[], now) {
                // rustls checks the name only once the chain is good. Our rule for names is below.
                Ok(_)
                | Err(Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })) =>
                    {}
                Err(error) => return Err(error),
            }
        } else {
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &roots.store,
                intermediates,
                now,
                self.algorithms.all,
            )?;
        }
        // libpq looks at only the first common name.
        let is_host = |name: &[u8]| name.eq_ignore_ascii_case(host.to_str().as_bytes());
        if self.check_name && !common_names(&fields).next().is_some_and(is_host) {
            verify_server_name(&parsed, host)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        // This checks against the bare key, since rustls cannot parse a version 1 certificate.
        let key = fields(certificate)?
            .subject_public_key_info
            .to_der()
            .map_err(|_| CertificateError::BadEncoding)?;
        verify_tls13_signature_with_raw_key(message, &key.into(), signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
