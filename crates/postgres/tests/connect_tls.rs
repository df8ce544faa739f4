//! Every `sslmode` against real servers, with psql as the reference.

use std::fs;
use std::process::Command;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair,
    date_time_ymd,
};
use sendoff_devdb::{Builder, Server};
use sendoff_postgres::{ConnectError, Target};
use tempfile::TempDir;

const MODES: [&str; 6] = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];
const HOST: &str = "db.test";
const IS_ENCRYPTED: &str = "select ssl::text from pg_stat_ssl where pid = pg_backend_pid()";

type Authority = CertifiedIssuer<'static, KeyPair>;

fn subject(common_name: &str, alt_names: &[&str]) -> CertificateParams {
    let mut params =
        CertificateParams::new(alt_names.iter().map(|&name| name.to_owned()).collect::<Vec<_>>())
            .unwrap();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}

fn expired(mut params: CertificateParams) -> CertificateParams {
    params.not_after = date_time_ymd(2001, 1, 1);
    params
}

fn authority(mut params: CertificateParams) -> Authority {
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// A certificate and its key.
fn issue(params: CertificateParams, by: &Authority) -> (String, String) {
    let key = KeyPair::generate().unwrap();
    (params.signed_by(&key, by).unwrap().pem(), key.serialize_pem())
}

fn with_tls((certificate, key): (String, String)) -> Builder {
    Server::temporary().setting("ssl", "on").file("server.crt", certificate).file("server.key", key)
}

/// A server, and a home folder that holds its authority as `right.crt` and another as `wrong.crt`.
struct Scene {
    server: Server,
    home: TempDir,
}

impl Scene {
    fn new(server: Builder, root: &Authority) -> Self {
        let scene = Self { server: server.start().unwrap(), home: tempfile::tempdir().unwrap() };
        scene.write("right.crt", &root.pem());
        scene.write("wrong.crt", &authority(subject("Stranger", &[])).pem());
        scene
    }

    fn signed(params: CertificateParams, adjust: impl FnOnce(Builder) -> Builder) -> Self {
        let root = authority(subject("Authority", &[]));
        Self::new(adjust(with_tls(issue(params, &root))), &root)
    }

    fn self_signed(params: CertificateParams) -> Self {
        let root = authority(params);
        Self::new(with_tls((root.pem(), root.key().serialize_pem())), &root)
    }

    fn write(&self, name: &str, contents: &str) {
        use std::os::unix::fs::PermissionsExt;
        let path = self.home.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        fs::set_permissions(path, PermissionsExt::from_mode(0o600)).unwrap();
    }

    /// `~` in the options stands for the home folder.
    fn url(&self, options: &str) -> String {
        let options = options.replace('~', self.home.path().to_str().unwrap());
        format!("{}?host={HOST}&hostaddr=127.0.0.1&{options}", self.server.url())
    }

    /// Whether our connection is encrypted.
    async fn connect(&self, options: &str) -> Result<bool, ConnectError> {
        let env = |name: &str| (name == "HOME").then(|| self.home.path().display().to_string());
        let (client, connection) =
            Target::parse_with_env(&self.url(options), env)?.connect("tester").await?;
        tokio::spawn(connection);
        Ok(client.query_one(IS_ENCRYPTED, &[]).await.unwrap().get::<_, &str>(0) == "true")
    }

    async fn refusal(&self, options: &str) -> String {
        self.connect(options).await.unwrap_err().to_string()
    }

    /// `T` for TLS, `p` for plain text or `-` for a refusal, once psql has done the same.
    async fn outcome(&self, options: &str) -> char {
        let mut psql = Command::new(self.server.bin_dir().join("psql"));
        psql.env_clear().env("HOME", self.home.path()).args([
            "-XAtw",
            "-c",
            IS_ENCRYPTED,
            &self.url(options),
        ]);
        let theirs = psql.output().unwrap();
        let ours = self.connect(options).await;
        let expected = theirs.status.success().then(|| theirs.stdout == b"true\n");
        assert_eq!(ours.clone().ok(), expected, "{options}: {ours:?}, but psql: {theirs:?}");
        expected.map_or('-', |encrypted| if encrypted { 'T' } else { 'p' })
    }

    /// The outcome of each mode: with no `sslrootcert`, with the right one and with a wrong one.
    async fn outcomes(&self) -> [String; 3] {
        let mut rows = <[String; 3]>::default();
        for (row, root) in
            rows.iter_mut().zip(["", "&sslrootcert=~/right.crt", "&sslrootcert=~/wrong.crt"])
        {
            for mode in MODES {
                row.push(self.outcome(&format!("sslmode={mode}{root}")).await);
            }
        }
        rows
    }
}

#[tokio::test]
async fn a_server_without_tls() {
    let scene = Scene::new(Server::temporary(), &authority(subject("Authority", &[])));
    assert_eq!(scene.outcomes().await, ["ppp---"; 3]);
    assert!(scene.refusal("sslmode=require").await.contains("Turn on ssl"));
}

#[tokio::test]
async fn a_private_authority() {
    let scene = Scene::signed(subject("db", &[HOST]), |server| server);
    assert_eq!(scene.outcomes().await, ["ppTT--", "ppTTTT", "ppp---"]);
    assert_eq!(scene.outcome("sslmode=require&channel_binding=require").await, 'T');
    assert!(scene.refusal("sslmode=verify-full").await.contains("set sslrootcert"));
    assert!(scene.refusal("sslrootcert=system").await.contains("sslrootcert"));
    assert!(scene.refusal("sslmode=require&sslrootcert=~/absent.crt").await.contains("absent.crt"));

    let root = fs::read_to_string(scene.home.path().join("right.crt")).unwrap();
    scene.write("windows.crt", &format!("\u{feff}{}", root.replace('\n', "\r\n")));
    assert!(scene.connect("sslmode=verify-full&sslrootcert=~/windows.crt").await.unwrap());
    scene.write("empty.crt", "");
    assert!(
        scene
            .refusal("sslmode=require&sslrootcert=~/empty.crt")
            .await
            .contains("no valid certificate")
    );
    scene.write(".postgresql/root.crt", &root);
    assert!(scene.connect("sslmode=verify-full").await.unwrap());
}

#[tokio::test]
async fn a_wrong_name_is_not_rescued_by_the_common_name() {
    let scene = Scene::signed(subject(HOST, &["other.test"]), |server| server);
    assert_eq!(scene.outcomes().await, ["ppTT--", "ppTTT-", "ppp---"]);
    assert!(
        scene
            .refusal("sslmode=verify-full&sslrootcert=~/right.crt")
            .await
            .contains("Set host to a name")
    );
}

#[tokio::test]
async fn an_expired_certificate() {
    for scene in [
        Scene::signed(expired(subject("db", &[HOST])), |server| server),
        Scene::self_signed(expired(subject(HOST, &[]))),
    ] {
        assert_eq!(scene.outcomes().await, ["ppTT--", "ppp---", "ppp---"]);
        assert!(scene.refusal("sslmode=verify-ca&sslrootcert=~/right.crt").await.contains("Renew"));
    }
}

#[tokio::test]
async fn a_self_signed_certificate_with_only_a_common_name() {
    let scene = Scene::self_signed(subject(HOST, &[]));
    assert_eq!(scene.outcomes().await, ["ppTT--", "ppTTTT", "ppp---"]);
    assert_eq!(
        scene.outcome("sslmode=verify-full&sslrootcert=~/right.crt&host=other.test").await,
        '-'
    );
}

#[tokio::test]
async fn a_server_that_takes_only_tls_1_2() {
    let scene = Scene::signed(subject("db", &[HOST]), |server| {
        let rules = "hostssl all all 127.0.0.1/32 scram-sha-256";
        server.file("pg_hba.conf", rules).setting("ssl_max_protocol_version", "TLSv1.2")
    });
    assert_eq!(scene.outcomes().await, ["-TTT--", "-TTTTT", "------"]);
    assert!(scene.refusal("sslmode=disable").await.contains("pg_hba.conf"));
}

#[tokio::test]
async fn a_server_that_offers_tls_and_takes_only_plain_text() {
    let rules = "hostnossl all all 127.0.0.1/32 scram-sha-256";
    let scene = Scene::signed(subject("db", &[HOST]), |server| server.file("pg_hba.conf", rules));
    assert_eq!(scene.outcomes().await, ["ppp---"; 3]);
}

#[tokio::test]
async fn a_client_certificate() {
    let clients = authority(subject("Clients", &[]));
    let scene = Scene::signed(subject("db", &[HOST]), |server| {
        let rules =
            "hostssl all all 127.0.0.1/32 cert\nhostnossl all all 127.0.0.1/32 scram-sha-256";
        server
            .file("pg_hba.conf", rules)
            .file("clients.crt", clients.pem())
            .setting("ssl_ca_file", "clients.crt")
    });
    let (certificate, key) = issue(subject("postgres", &[]), &clients);
    scene.write("client.crt", &certificate);
    scene.write("client.key", &key);
    scene.write("other.key", &KeyPair::generate().unwrap().serialize_pem());

    assert_eq!(scene.outcome("sslmode=require").await, '-');
    assert_eq!(
        scene.outcome("sslmode=require&sslcert=~/client.crt&sslkey=~/client.key").await,
        'T'
    );
    assert!(
        scene
            .refusal("sslmode=require&sslcert=~/client.crt&sslkey=~/other.key")
            .await
            .contains("belongs to sslcert")
    );
}
