//! OIDC tokens from `sendoff serve`. The library `jose` verifies ours, and Google is a mock.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::Path,
    process::Command,
    sync::{Arc, Mutex},
};

use crate::support::{App, Process, Receiver, Reply, eventually};

/// Makes keys with `openssl`, a command to a line.
fn openssl(app: &App, commands: &str) {
    for command in commands.lines() {
        let mut openssl = Command::new("openssl");
        Process::spawn(openssl.args(command.split_whitespace()).current_dir(app.dir())).wait().ok();
    }
}

/// The issuer's steady URL, which passes requests to the current relay.
struct Front {
    url: String,
    relay: Arc<Mutex<String>>,
    _receiver: Receiver,
}

impl Front {
    fn new() -> Self {
        let relay = Arc::<Mutex<String>>::default();
        let current = relay.clone();
        let receiver = Receiver::new(move |arrival| {
            let mut stream = TcpStream::connect(&*current.lock().unwrap()).unwrap();
            let mut reply = String::new();
            stream.write_all(format!("GET {} HTTP/1.0\r\n\r\n", arrival.path).as_bytes()).unwrap();
            stream.read_to_string(&mut reply).unwrap();
            assert!(!reply.contains("\"d\""), "a private key is published");
            Reply::ok().body(reply.split_once("\r\n\r\n").unwrap().1)
        });
        Self { url: receiver.url.clone(), relay, _receiver: receiver }
    }

    fn serve(&self, app: &App) -> Process {
        let arguments = ["serve", "--listen", "127.0.0.1:0", "--log", "debug"];
        let relay = Process::relay(&mut app.command(&arguments));
        *self.relay.lock().unwrap() = relay.address();
        relay
    }
}

/// The example that verifies tokens, and its URL.
fn worker(issuer: &str) -> (Process, String) {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/node/verify-token.js");
    let settings = [("ISSUER", issuer), ("AUDIENCE", "worker"), ("PORT", "0")];
    let mut worker = Process::spawn(Command::new("node").arg(script).envs(settings));
    eventually("the worker starts", || !worker.is_running() || worker.stdout().ends_with('\n'));
    let url = worker.stdout().trim().replace("listening on ", "http://");
    (worker, url)
}

#[test]
fn a_worker_verifies_our_tokens_through_discovery_and_across_rotations() {
    let (app, front) = (App::new(), Front::new());
    openssl(
        &app,
        "genpkey -algorithm RSA -out rsa.pem
        genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out ec.pem
        genrsa -traditional -out old-style-rsa.pem 3072
        ecparam -genkey -name prime256v1 -out old-style-ec.pem
        pkey -in ec.pem -pubout -out ec.pub
        pkey -in old-style-rsa.pem -pubout -out old-style-rsa.pub",
    );
    let (worker, url) = worker(&front.url);
    // The worker fetches the keys once, from the first relay.
    let next = "{ file = 'ec.pub' }, { file = 'old-style-rsa.pub' }, { file = 'old-style-ec.pem' }";
    let rounds = [
        ("rsa", next, "worker", "delivered 1"),
        ("ec", "", "worker", "delivered 2"),
        ("old-style-rsa", "", "worker", "delivered 3"),
        ("old-style-ec", "", "worker", "delivered 4"),
        ("ec", "", "another", "dead 1, delivered 4"),
    ];
    for (key, published, audience, states) in rounds {
        app.config(&format!(
            "[oidc]
            issuer = '{}'
            signing_key.file = '{key}.pem'
            published_keys = [{published}]
            [queues.q]
            topics = ['q']
            http.url = '{url}'
            http.dead_on = [401]
            http.oidc = {{ provider = 'sendoff', audience = '{audience}', service_account = 'a@x.test' }}",
            front.url
        ));
        let relay = front.serve(&app);
        app.enqueue("q", "", "hello");
        app.await_states("q", states);
        assert!(!relay.stop().stderr.contains("eyJ"));
    }
    assert_eq!(worker.stdout().matches(" from a@x.test").count(), 4);
}

#[test]
fn a_key_that_cannot_sign_stops_the_relay_from_starting() {
    let app = App::with(
        "oidc = { issuer = 'https://a.test', signing_key.file = 'key.pem' }
        queues.q = { topics = ['q'], stdout = {} }",
    );
    for (options, cause) in [
        ("RSA -pkeyopt rsa_keygen_bits:1024", "2048"),
        ("EC -pkeyopt ec_paramgen_curve:P-384", "P-256"),
        ("ED25519", "P-256"),
        ("ED25519 -aes128 -pass pass:hunter2", "passphrase"),
    ] {
        openssl(&app, &format!("genpkey -out key.pem -algorithm {options}"));
        let refusal = app.run(&["serve"]).refused(&["sendoff.toml:1", cause]).stderr;
        let pem = fs::read_to_string(app.dir().join("key.pem")).unwrap();
        assert!(!refusal.contains(pem.lines().nth(1).unwrap()));
    }
    assert!(app.run(&["check"]).refused(&[]).stdout.contains("passphrase"));
}

#[cfg(feature = "google")]
#[test]
fn googles_token_outlasts_an_outage_and_a_401_with_nothing_held() {
    use base64::prelude::*;
    use serde_json::json;

    let expiry = json!({ "exp": jiff::Timestamp::now().as_second() + 3600 }).to_string();
    let claims = BASE64_URL_SAFE_NO_PAD.encode(expiry);
    let google = Receiver::new(move |arrival| match arrival.repeats {
        0 => Reply::hang_up(),
        nth => {
            Reply::ok().body(json!({ "id_token": format!("e30.{claims}.hush-{nth}0") }).to_string())
        }
    });
    let worker = Receiver::new(|arrival| {
        let token = arrival.header("x-serverless-authorization");
        Reply::status(if token.ends_with("hush-20") { 200 } else { 401 }).body(token)
    });
    let app = App::with(&worker.queue(
        "q",
        "on_unknown = 'hold'
        retry = { min_backoff = '200ms', max_backoff = '200ms' }
        http.oidc = { provider = 'google', header = 'x-serverless-authorization' }",
    ));
    openssl(&app, "genpkey -algorithm RSA -out key.pem");
    let key_file = json!({
        "type": "service_account",
        "project_id": "example",
        "private_key_id": "key-1",
        "private_key": fs::read_to_string(app.dir().join("key.pem")).unwrap(),
        "client_email": "relay@x.test",
        "token_uri": google.url,
    });
    app.write("key.json", key_file.to_string());
    let mut command = app.command(&["serve", "--log", "debug"]);
    let relay = Process::relay(command.env("GOOGLE_APPLICATION_CREDENTIALS", "key.json"));
    let ids: Vec<_> = (0..20).map(|_| app.enqueue("q", "", "hello")).collect();
    app.await_states("q", "delivered 20");

    assert_eq!(google.count(), 3);
    let history = app.run(&["messages", "show", &ids[0]]).ok().stdout + &relay.stop().stderr;
    assert!(history.contains("cannot get a token") && !history.contains("hush"), "{history}");
}
