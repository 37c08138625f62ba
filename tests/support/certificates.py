import subprocess


def self_signed(folder, name, host):
    """Writes NAME.crt and NAME.key. The host is as openssl takes it, such as DNS:localhost."""
    new = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key -out {name}.crt"
    subject = f"-subj /CN={name} -addext subjectAltName={host}"
    subprocess.run(["openssl", *new.split(), *subject.split()], cwd=folder, check=True, capture_output=True)
