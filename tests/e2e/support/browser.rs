//! Headless Chromium, driven over WebDriver. It can reach nothing but loopback.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use base64::Engine;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::process::http;
use super::{Process, free_port, install, temp_dir};

pub struct Browser {
    session: String,
    client: reqwest::blocking::Client,
    _driver: Process,
    _profile: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        install("browser");
        let (port, profile) = (free_port(), temp_dir());
        let mut command = Command::new("chromedriver");
        command.arg(format!("--port={port}"));
        let mut driver = Process::spawn("chromedriver", command.env("TMPDIR", profile.path()));
        let client = http();
        let url = format!("http://127.0.0.1:{port}");
        driver.until("it listens", || {
            client.get(format!("{url}/status")).send().is_ok()
        });

        let folder = format!("--user-data-dir={}", profile.path().display());
        let mut args = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--hide-scrollbars",
            "--window-size=1200,900",
            &folder,
        ];
        let is_root = profile.path().metadata().unwrap().uid() == 0;
        args.extend(is_root.then_some("--no-sandbox"));
        let mut browser = Self {
            session: format!("{url}/session"),
            client,
            _driver: driver,
            _profile: profile,
        };
        let wanted =
            json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": args}}}});
        let id = browser.post("", &wanted)["sessionId"].take();
        browser.session += &format!("/{}", id.as_str().unwrap());
        browser
    }

    #[track_caller]
    fn post(&self, path: &str, body: &Value) -> Value {
        let request = self.client.post(format!("{}{path}", self.session));
        let mut reply: Value = request.json(body).send().unwrap().json().unwrap();
        assert!(reply["value"]["error"].is_null(), "{reply}");
        reply["value"].take()
    }

    pub fn open(&self, url: &str) {
        self.post("/url", &json!({"url": url}));
    }

    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        let script = format!("return {expression}");
        self.post("/execute/sync", &json!({"script": script, "args": []}))
    }

    /// The visible text of each element that a CSS selector matches.
    #[track_caller]
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({})]", json!(selector));
        let texts = self.evaluate(&format!("{all}.map(it => it.innerText ?? '')"));
        serde_json::from_value(texts).unwrap()
    }

    /// Saves the whole page as `NAME.png`, if `GRAPHTAP_SCREENSHOTS` names a folder.
    pub fn screenshot(&self, name: &str) {
        let Some(folder) = std::env::var_os("GRAPHTAP_SCREENSHOTS") else {
            return;
        };
        let size = self.evaluate("[innerWidth, document.body.offsetHeight]");
        let clip = json!({"x": 0, "y": 0, "width": size[0], "height": size[1], "scale": 1});
        let params = json!({"clip": clip, "captureBeyondViewport": true});
        let command = json!({"cmd": "Page.captureScreenshot", "params": params});
        let shot = self.post("/goog/cdp/execute", &command);
        let png = base64::engine::general_purpose::STANDARD.decode(shot["data"].as_str().unwrap());
        let file = std::path::Path::new(&folder).join(format!("{name}.png"));
        std::fs::write(file, png.unwrap()).unwrap();
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // The driver ends the browser. If that fails, the end of the tests does.
        let _ = self.client.delete(&self.session).send();
    }
}
