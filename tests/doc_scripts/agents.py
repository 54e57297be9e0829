SCRIPT = ["About seven hours.", "Toget 08:25 er forsinket.", "Spor 4.", "It has a café car.", "Yes, 899 is right."]
