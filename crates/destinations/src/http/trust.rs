//! Which certificate authorities a destination believes.

use std::{
    collections::{HashMap, hash_map::Entry},
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};

use super::{Error, Url};

/// Loads each set of authorities once, however many destinations use it.
#[derive(Debug, Default)]
pub struct Trust {
    loaded: HashMap<Authorities, Arc<ClientConfig>>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
enum Authorities {
    /// For cleartext, which must work on a system with no certificates.
    None,
    System,
    File(PathBuf),
}

impl Trust {
    pub(super) fn config(
        &mut self,
        url: &Url,
        ca_file: Option<&Path>,
    ) -> Result<Arc<ClientConfig>, Error> {
        let authorities = match ca_file {
            Some(path) => Authorities::File(path.into()),
            None if url.is_tls() => Authorities::System,
            None => Authorities::None,
        };
        Ok(match self.loaded.entry(authorities) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => {
                let config = client_config(entry.key().roots()?);
                entry.insert(Arc::new(config)).clone()
            }
        })
    }
}

impl Authorities {
    fn roots(&self) -> Result<RootCertStore, Error> {
        let mut roots = RootCertStore::empty();
        match self {
            Self::None => {}
            Self::System => {
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
                if roots.is_empty() {
                    return Err(Error::NoSystemRoots);
                }
            }
            Self::File(path) => add_file(&mut roots, path)
                .map_err(|error| Error::CaFile(path.clone(), error.to_string()))?,
        }
        Ok(roots)
    }
}

fn add_file(roots: &mut RootCertStore, path: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let pem = std::fs::read_to_string(path)?;
    for certificate in CertificateDer::pem_slice_iter(pem.trim_start_matches('\u{feff}').as_bytes())
    {
        // The parser's own errors quote the file, which may be a private key named by mistake.
        roots.add(certificate.map_err(|_| "it is not valid PEM")?)?;
    }
    if roots.is_empty() { Err("it holds none".into()) } else { Ok(()) }
}

fn client_config(roots: RootCertStore) -> ClientConfig {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but needs no aws-lc")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions")
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    config
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn destinations_share_one_configuration() {
        let mut trust = Trust::default();
        let mut config = |url: &str| trust.config(&url.parse().unwrap(), None).unwrap();
        assert!(Arc::ptr_eq(&config("http://127.0.0.1/a"), &config("http://localhost/b")));
    }
}
