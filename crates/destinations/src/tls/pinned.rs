//! Trusts a server whose own certificate is in `ca_file`.

use std::sync::Arc;

use rustls::{
    DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};
use sendoff_core::certificate::{check_dates, common_names, fields};

#[derive(Debug)]
pub(super) struct PinnedOrIssued {
    pinned: Vec<CertificateDer<'static>>,
    issued: Arc<WebPkiServerVerifier>,
}

impl PinnedOrIssued {
    /// Trusts each of the certificates, and those that they have issued.
    pub(super) fn new(pinned: Vec<CertificateDer<'static>>) -> Result<Self, String> {
        let mut roots = RootCertStore::empty();
        for certificate in &pinned {
            roots.add(certificate.clone()).map_err(|error| error.to_string())?;
        }
        let issued =
            WebPkiServerVerifier::builder_with_provider(roots.into(), super::provider().into());
        Ok(Self { pinned, issued: issued.build().map_err(|error| error.to_string())? })
    }
}

/// Checks a pinned certificate's dates and name.
fn verify_pinned(der: &CertificateDer, name: &ServerName, time: UnixTime) -> Result<(), Error> {
    let (parsed, fields) = (ParsedCertificate::try_from(der)?, fields(der)?);
    check_dates(&fields, time)?;
    let is_named =
        common_names(&fields).any(|it| it.eq_ignore_ascii_case(name.to_str().as_bytes()));
    if is_named { Ok(()) } else { verify_server_name(&parsed, name) }
}

impl ServerCertVerifier for PinnedOrIssued {
    fn verify_server_cert(
        &self,
        server: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.issued.verify_server_cert(server, intermediates, name, ocsp, now) {
            Err(_) if self.pinned.iter().any(|pinned| pinned == server) => {
                verify_pinned(server, name, now).map(|()| ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.issued.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.issued.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.issued.supported_verify_schemes()
    }
}
