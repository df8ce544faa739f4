//! Checks of a server's certificate that is trusted for itself, and so has no chain for rustls to check.
//!
//! `openssl req -x509` marks its certificate as an authority, and often names the host only in its
//! subject. rustls refuses both in a server.

use rustls::{CertificateError, pki_types::UnixTime};
use x509_cert::{
    Certificate, TbsCertificate,
    der::{
        Decode,
        oid::db::{rfc4519::COMMON_NAME, rfc5280::ID_CE_SUBJECT_ALT_NAME},
    },
};

/// Reads a certificate, even one of X.509 version 1.
pub fn fields(der: &[u8]) -> Result<TbsCertificate, CertificateError> {
    Ok(Certificate::from_der(der).or(Err(CertificateError::BadEncoding))?.tbs_certificate)
}

/// Refuses a certificate that is not valid at `time`.
pub fn check_dates(fields: &TbsCertificate, time: UnixTime) -> Result<(), CertificateError> {
    let [not_before, not_after] = [fields.validity.not_before, fields.validity.not_after]
        .map(|date| UnixTime::since_unix_epoch(date.to_unix_duration()));
    if time < not_before {
        Err(CertificateError::NotValidYetContext { time, not_before })
    } else if time > not_after {
        Err(CertificateError::ExpiredContext { time, not_after })
    } else {
        Ok(())
    }
}

/// The common names in its subject. They count only if it has no alternative names.
pub fn common_names(fields: &TbsCertificate) -> impl Iterator<Item = &[u8]> {
    let counts = fields.extensions.iter().flatten().all(|it| it.extn_id != ID_CE_SUBJECT_ALT_NAME);
    let subject = fields.subject.0.iter().flat_map(|part| part.0.iter());
    subject.filter(move |it| counts && it.oid == COMMON_NAME).map(|it| it.value.value())
}
