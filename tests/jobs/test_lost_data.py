import shutil

import pytest

from lasttoken import Settings
from tests.server.serving import served


class Healthy:
    stats = check_health = staticmethod(lambda: None)


@pytest.mark.parametrize("replaced", [False, True], ids=["gone", "replaced"])
def test_a_lost_data_directory_is_an_error_that_names_it_until_it_is_back(tmp_path, replaced):
    data, away = tmp_path / "data", tmp_path / "away"
    with served(Settings(data_dir=data, admin_key="key"), Healthy()) as http:
        http.headers["Authorization"] = "Bearer key"
        assert http.get("/health").status_code == 200
        data.rename(away)
        if replaced:
            shutil.copytree(away, data)
        job, upload = http.post("/admin/jobs/tokenize", json={}), http.put("/admin/files/a.txt", content="a")
        for response in (http.get("/health"), http.get("/admin/jobs"), job, upload):
            assert response.status_code == 503 and f"data directory {data}" in response.json()["error"]
        assert data.exists() == replaced
        shutil.rmtree(data, ignore_errors=True)
        away.rename(data)
        assert http.get("/health").status_code == http.get("/admin/jobs").status_code == 200
