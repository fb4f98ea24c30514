"""Regenerate the sample data in this directory. Needs scikit-learn."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

DATA_DIRECTORY = Path(__file__).parent


def write_libsvm_split(name, labels, rows, training_count, precision=4):
    lines = [
        " ".join([f"{label:.4g}", *(f"{j}:{value:.{precision}g}" for j, value in enumerate(row, 1) if value)]) + "\n"
        for label, row in zip(labels, rows)
    ]
    (DATA_DIRECTORY / f"{name}.train.libsvm").write_text("".join(lines[:training_count]))
    (DATA_DIRECTORY / f"{name}.test.libsvm").write_text("".join(lines[training_count:]))


digits = load_digits()
write_libsvm_split("digits", digits.target, digits.data / 16, training_count=1297)

rng = np.random.default_rng(0)
angles = rng.uniform(-1.2, 1.2, (4000, 8)).round(3)
tips = np.exp(1j * angles.cumsum(axis=1)).mean(axis=1)
write_libsvm_split("arm", np.abs(tips) + rng.normal(0, 0.01, len(tips)), angles, training_count=3000)

rng = np.random.default_rng(1)
with open(DATA_DIRECTORY / "flats.csv", "w") as flats:
    flats.write("id,listed,district,area,rooms,floor,lift,price\n")
    for number in range(1, 201):
        district, premium = [("Harbour", 1.3), ("Old Town", 1.5), ("Riverside", 1.0)][rng.integers(3)]
        area, floor, lift = rng.uniform(25, 140), rng.integers(-1, 9), rng.choice(["no", "yes"])
        price = round(area * premium * rng.normal(3000 + 200 * (lift == "yes"), 150), -2)
        listed = np.datetime64("2024-01-01") + rng.integers(366)
        floor_cell = floor if rng.random() > 0.05 else ""
        flats.write(
            f"F{number:03},{listed},{district},{area:.1f},{1 + area // 30:.0f},{floor_cell},{lift},{price:.0f}\n"
        )

rng = np.random.default_rng(2)
lines = []
for number, day in enumerate(np.sort(rng.integers(730, size=3000)), 1):
    plan, fee, risk = [("basic", 20, 0.5), ("family", 45, -0.7), ("plus", 35, 0.0)][rng.integers(3)]
    age, calls, hours = rng.integers(18, 80), rng.poisson(1.2), rng.gamma(2, 9)
    risk += 2.5 * (calls > 2) + 2.8 * np.exp(-hours / 8) + ((age - 50) / 22) ** 2 - 4.4
    churned = "yes" if rng.random() < 1 / (1 + np.exp(-1.2 * risk)) else "no"
    joined, age_cell = np.datetime64("2023-01-01") + day, age if rng.random() > 0.05 else ""
    fee += rng.integers(-5, 6)
    lines.append(f"C{number:04},{joined},{plan},{fee},{age_cell},{calls},{hours:.1f},{churned}\n")
for split, split_lines in ("train", lines[:2400]), ("test", lines[2400:]):
    header = "customer,joined,plan,fee,age,calls,hours,churned\n"
    (DATA_DIRECTORY / f"churn.{split}.csv").write_text(header + "".join(split_lines))

rng = np.random.default_rng(3)
lines = []
for number in range(1, 4001):
    age, income, price, hour = rng.uniform(-1, 1, 4)
    words = " ".join(rng.choice(["cheap", "new", "sale", "shoes", "coat", "watch", "book", "lamp"], 2, False))
    # People click on prices that suit their income, at hours that suit their age.
    appeal = 3.5 - 6 * abs(price - income) - 3 * abs(hour + age) + ("sale" in words)
    label = 1 if rng.random() < 1 / (1 + np.exp(-appeal)) else -1
    namespaces = f"|user age:{age:.2f} income:{income:.2f} |offer price:{price:.2f} hour:{hour:.2f} |title {words}"
    lines.append(f"{label} 'v{number}{namespaces}\n")
for split, split_lines in ("train", lines[:3000]), ("test", lines[3000:]):
    (DATA_DIRECTORY / f"clicks.{split}.vw").write_text("".join(split_lines))

rng = np.random.default_rng(4)
seconds, day = rng.integers(4 * 3600, 20 * 3600, 4000), rng.integers(1, 366, 4000)
cloud_cover, temperature = rng.uniform(0, 1, 4000).round(2), rng.normal(285, 8, 4000).round(1)
latitude, declination = np.radians(52), np.radians(-23.4) * np.cos(2 * np.pi * (day + 10) / 365)
hour_angle = 2 * np.pi * (seconds / 86_400 - 0.5)
sun_height = np.sin(latitude) * np.sin(declination) + np.cos(latitude) * np.cos(declination) * np.cos(hour_angle)
power = 5 * sun_height.clip(0) * (1 - 0.6 * cloud_cover) * (1 - 0.004 * (temperature - 298)) + rng.normal(0, 0.05, 4000)
conditions = np.column_stack([seconds, day, cloud_cover, temperature])
write_libsvm_split("solar", power, conditions, training_count=3000, precision=6)
