//! Certificate revocation lists: `sslcrl` and `sslcrldir`.

use std::cmp::Reverse;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use rustls::RootCertStore;
use rustls::client::WebPkiServerVerifier;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateRevocationListDer;
use sendoff_core::certificate::fields;
use x509_cert::crl::{CertificateList, TbsCertList};
use x509_cert::der::Decode;

use super::ConnectError;
use super::tls::{file_error, read_pem, sections};

const REMEDY: &str = "Give revocation lists in PEM, of X.509 version 2 with a CRL number";

/// The lists in a file and in a folder, newest first.
#[derive(Default)]
pub(super) struct Lists(Vec<(TbsCertList, CertificateRevocationListDer<'static>)>);

impl Lists {
    pub(super) fn load(file: Option<&Path>, folder: Option<&Path>) -> Result<Self, ConnectError> {
        let mut lists = Self::default();
        if let Some(file) = file {
            lists.add("sslcrl", file)?;
        }
        if let Some(folder) = folder {
            let remedy = "Give a folder of revocation lists that `openssl rehash` has prepared";
            let unusable = |cause: &dyn Display| file_error("sslcrldir", folder, cause, remedy);
            let files = hashed_files(folder).map_err(|error| unusable(&error))?;
            files.iter().try_for_each(|file| lists.add("sslcrldir", file))?;
            if lists.0.is_empty() {
                return Err(unusable(&"it holds no revocation list"));
            }
        }
        // rustls reads only the first list of each authority.
        lists.0.sort_by_key(|(list, _)| Reverse(list.this_update.to_unix_duration()));
        Ok(lists)
    }

    fn add(&mut self, parameter: &'static str, path: &Path) -> Result<(), ConnectError> {
        let unusable = |cause: &dyn Display| file_error(parameter, path, cause, REMEDY);
        let found = read_pem(path, "revocation list", sections::<CertificateRevocationListDer>);
        for der in found.map_err(|cause| unusable(&cause))? {
            let list = CertificateList::from_der(&der).map_err(|error| unusable(&error))?;
            self.0.push((list.tbs_cert_list, der));
        }
        Ok(())
    }

    /// Whether a list has this certificate. rustls does not ask that about a trusted one.
    pub(super) fn revoke(&self, certificate: &[u8]) -> bool {
        self.0.iter().any(|(list, _)| {
            let Ok(fields) = fields(certificate) else { return false };
            let mut revoked = list.revoked_certificates.iter().flatten();
            list.issuer == fields.issuer
                && revoked.any(|entry| entry.serial_number == fields.serial_number)
        })
    }

    /// If there are lists, a verifier that needs a current one for each link of a chain, as psql does.
    pub(super) fn verifier(
        self,
        roots: &RootCertStore,
        provider: Arc<CryptoProvider>,
    ) -> Result<Option<Arc<WebPkiServerVerifier>>, ConnectError> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let builder = WebPkiServerVerifier::builder_with_provider(roots.clone().into(), provider);
        let builder = builder.with_crls(self.0.into_iter().map(|(_, der)| der));
        builder.enforce_revocation_expiration().build().map(Some).map_err(|error| {
            ConnectError::invalid(format!("cannot use sslcrl or sslcrldir: {error}. {REMEDY}"))
        })
    }
}

/// The files that OpenSSL would read, which have names like `5ed36f99.r0`.
fn hashed_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let number = |path: &Path| path.extension()?.to_str()?.strip_prefix('r')?.parse::<u32>().ok();
    let entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    Ok(entries.iter().map(|entry| entry.path()).filter(|path| number(path).is_some()).collect())
}
